"""Times one system on one workload, in a process of its own, and prints the result as JSON."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

Step = Callable[[], float]


def onnxtrain_step(workload: str, folder: Path, threads: int, dropout: bool) -> Step:
    import numpy as np

    import onnxtrain

    batch = list(np.load(folder / f"{workload}.npz").values())
    trainer = onnxtrain.Trainer(folder / f"{workload}-{dropout}.onnx", threads=threads)
    return lambda: trainer.train_step(*batch)


def pytorch_step(workload: str, folder: Path, threads: int, dropout: bool) -> Step:
    import torch

    from workloads import WORKLOADS

    torch.set_flush_denormal(True)  # Before the threads start, so that they inherit it.
    torch.set_num_threads(threads)
    model, (*inputs, labels) = WORKLOADS[workload].model_and_batch(dropout)
    if inputs[0].ndim == 4:
        model = model.to(memory_format=torch.channels_last)
        inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(*inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


SYSTEMS = {"onnxtrain": onnxtrain_step, "pytorch": pytorch_step}


def median_milliseconds(step: Step, seconds: float) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("workload")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--seconds", type=float, help="without it: no dropout, and no timing")
    options = parser.parse_args()

    timed = options.seconds is not None
    step = SYSTEMS[options.system](options.workload, options.folder, options.threads, timed)
    losses = [step() for _ in range(2)]
    print(json.dumps(median_milliseconds(step, options.seconds) if timed else losses))


if __name__ == "__main__":
    main()
