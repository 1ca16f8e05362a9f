"""Runs one system on one workload, in a process of its own.

It reads a request from each line of its input and answers with a line of JSON. It imports only
the system that it runs, so that its memory is that system's.
"""

import argparse
import importlib
import json
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from files import Files, Task


def peak_megabytes() -> float:
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kibibytes) * 1024 / 1e6


def run_steps(step: Callable[[], float], steps: int, seconds: float) -> dict[str, Any]:
    """Takes at least `steps` steps, and goes on for at least `seconds`."""
    losses, times = [], []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < steps:
        loss = step()
        times.append(1000 * (time.perf_counter() - start))
        if len(losses) < steps:
            losses.append(loss)
    return {"losses": losses, "times": times, "peak_megabytes": peak_megabytes()}


def serve(options: argparse.Namespace, answer: Callable[[dict[str, Any]], None]) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    system = importlib.import_module(options.module)
    files = Files(options.workload)
    task = Task(
        files, files.facts(), files.batch(), options.threads, options.dropout, options.precision
    )
    start = time.perf_counter()
    step = system.open_step(task)
    answer({"opening_milliseconds": 1000 * (time.perf_counter() - start)})
    for request in sys.stdin:
        answer(run_steps(step, **json.loads(request)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", help="has open_step(task)")
    parser.add_argument("workload")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--precision", required=True)
    parser.add_argument("--dropout", action="store_true")
    options = parser.parse_args()

    # Whatever a library prints must not mix with the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def answer(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=answers, flush=True)

    try:
        serve(options, answer)
    except Exception as error:  # A peer that cannot train a model is a result.
        traceback.print_exc()
        answer({"error": f"{type(error).__name__}: {error}"})


if __name__ == "__main__":
    main()
