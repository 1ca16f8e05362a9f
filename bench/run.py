"""Times training steps beside PyTorch, and large matrix products beside the machine's peak."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from workloads import WORKLOADS

# With these, glibc keeps freed memory and uses huge pages, which can speed PyTorch up a lot.
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
    "MALLOC_TOP_PAD_": "268435456",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
CONTENDERS = [("onnxtrain", {}), ("pytorch", {}), ("pytorch", TUNED_ALLOCATOR)]


def output_of(command: list[Any], environment: dict[str, str] | None = None) -> Any:
    variables = os.environ | (environment or {})
    return json.loads(subprocess.check_output([str(part) for part in command], env=variables))


def compare(workload: str, folder: Path, options: argparse.Namespace) -> tuple[float, float]:
    """Our step time, and PyTorch's under whichever allocator suits it better."""
    for dropout in (False, True):
        batch = WORKLOADS[workload].export(folder / f"{workload}-{dropout}.onnx", dropout)
    np.savez(folder / f"{workload}.npz", *batch)

    def worker(system: str) -> list[Any]:
        script = Path(__file__).with_name("worker.py")
        return [sys.executable, script, system, workload, folder, "--threads", options.threads]

    ours, theirs = output_of(worker("onnxtrain")), output_of(worker("pytorch"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, err_msg=f"{workload}: the losses differ")
    rounds = [
        [
            output_of([*worker(system), "--seconds", options.seconds], variables)
            for system, variables in CONTENDERS
        ]
        for _ in range(options.rounds)
    ]
    own, *peers = map(statistics.median, zip(*rounds, strict=True))
    return own, min(peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(WORKLOADS)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="for each system in each round")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")

    print("| Workload | onnxtrain, ms | PyTorch eager, ms | Speed-up |\n|-|-|-|-|")
    with tempfile.TemporaryDirectory() as folder:
        for workload in options.workloads or WORKLOADS:
            ours, theirs = compare(workload, Path(folder), options)
            print(f"| {workload} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f}x |", flush=True)

    matmul = output_of(["matmul_bench", options.threads])
    print(f"\n| Product | GFLOP/s | Share of the peak of {matmul['peak']:.0f} |\n|-|-|-|")
    for name, speed in matmul["products"].items():
        print(f"| {name} | {speed:.0f} | {speed / matmul['peak']:.0%} |")


if __name__ == "__main__":
    main()
