"""Times steps with and without a memory limit, and measures the memory of their processes."""

import argparse
import json
import statistics
from contextlib import ExitStack
from dataclasses import asdict, replace

import numpy as np

import onnxtrain
from files import Files
from prepare import prepared
from process import Worker
from systems import OURS
from tables import figure, print_table
from workloads import WORKLOADS

# How many times as long as in the race each sequence is.
LONGER = {"minilm": 4}


def variant(files: Files, limit: int | None) -> Files:
    """The workload with its sequences lengthened, and this limit."""
    own = Files(f"{files.workload}-{'limited' if limit else 'unlimited'}")
    own.folder.mkdir(parents=True, exist_ok=True)
    for with_dropout in (False, True):
        own.model_path(with_dropout).unlink(missing_ok=True)
        own.model_path(with_dropout).symlink_to(files.model_path(with_dropout))
    repeats = LONGER.get(files.workload, 1)
    np.savez(own.batch_path, *(np.tile(x, repeats) if x.ndim == 2 else x for x in files.batch()))
    facts = files.facts()
    facts = replace(facts, trainer_options=facts.trainer_options | {"memory_limit": limit})
    own.facts_path.write_text(json.dumps(asdict(facts)))
    return own


def report_for(files: Files, threads: int) -> onnxtrain._core.MemoryReport:
    facts = files.facts()
    path = files.model_path(with_dropout=facts.dropout > 0)
    return onnxtrain.Trainer(path, threads=threads, **facts.trainer_options).memory(*files.batch())


def measure(files: Files, options: argparse.Namespace) -> dict[str, str]:
    unlimited = variant(files, None)
    report = report_for(unlimited, options.threads)
    with Worker(OURS, unlimited, options.threads) as worker:
        peak = worker.take_turn(1).peak_megabytes * 1e6
    limit = int(peak - report.plain.activations * (1 - options.share))
    limited = variant(files, limit)
    planned = report_for(limited, options.threads).planned
    with ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(OURS, f, options.threads)) for f in (unlimited, limited)
        ]
        first = [worker.take_turn(1) for worker in workers]
        rounds = [[worker.take_turn(1) for worker in workers] for _ in range(options.rounds)]
    np.testing.assert_allclose(first[1].losses, first[0].losses, rtol=1e-5)
    extra = statistics.median(ours.milliseconds / plain.milliseconds for plain, ours in rounds) - 1
    return {
        "Workload": files.workload,
        "Activations, MB": figure(report.plain.activations / 1e6),
        "Limited, MB": figure(planned.activations / 1e6),
        "Step, ms": figure(statistics.median(plain.milliseconds for plain, _ in rounds)),
        "Extra time": f"{extra:+.0%}",
        "memory_limit, MB": figure(limit / 1e6),
        "Process peak, MB": figure(rounds[-1][0].peak_megabytes),
        "Limited peak, MB": figure(rounds[-1][1].peak_megabytes),
        "Choice": planned.name,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, metavar="NAME")
    parser.add_argument("--share", type=float, default=1 / 3, help="of the activations to allow")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    names = options.workloads or ["minilm", "mobilenet_v2"]
    print_table([measure(prepared(name), options) for name in names])


if __name__ == "__main__":
    main()
