"""Times onnxtrain alone: on new lengths, padding, a long run, more threads and shared cores."""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace

from changing_lengths import WHOLE_STEPS, shorter_lengths
from files import Files
from padded_batches import KINDS
from prepare import prepared
from process import Worker
from race import FEWEST_STEPS, add_options, parse_options
from systems import OURS
from tables import figure, print_table, ratio
from wide_workloads import ALL_WORKLOADS

Row = dict[str, str]
LARGE = ["resnet18", "mobilenet_v2", "minilm", "lora", "lstm"]


def new_lengths(files: Files, options: argparse.Namespace) -> Row:
    count = min(options.lengths, len(shorter_lengths(files.batch())))
    with Worker(replace(OURS, module="changing_lengths"), files, options.threads) as worker:
        before = worker.take_turn(WHOLE_STEPS)
        after = worker.take_turn(2 * count)
    new, planned = statistics.mean(after.times[::2]), statistics.mean(after.times[1::2])
    return {
        "Lengths": str(count),
        "New length, ms": figure(new),
        "The same again, ms": figure(planned),
        "Extra": f"{new / planned - 1:+.1%}",
        "Peak before, MB": figure(before.peak_megabytes),
        "Peak after, MB": figure(after.peak_megabytes),
    }


def padding(files: Files, options: argparse.Namespace) -> Row:
    system = replace(OURS, module="padded_batches")
    with Worker(system, files, options.threads) as worker:
        worker.take_turn(2 * len(KINDS))
        times = worker.take_turn(FEWEST_STEPS * options.rounds * len(KINDS)).times
    plain, full, half, new = (statistics.median(times[i :: len(KINDS)]) for i in range(len(KINDS)))
    return {
        "Full, not skipping, ms": figure(plain),
        "Full, ms": figure(full),
        "Half padding, ms": figure(half),
        "Speed-up": ratio(full / half),
        "A new count of tokens, ms": figure(new),
    }


def long_run(files: Files, options: argparse.Namespace) -> Row:
    """The batch never changes, so the loss nears zero and the gradients near the denormals."""
    parts = 10
    with Worker(OURS, files, options.threads) as worker:
        turns = [worker.take_turn(max(1, options.steps // parts)) for _ in range(parts)]
    first, last = turns[0], turns[-1]
    return {
        "Steps": str(sum(len(turn.times) for turn in turns)),
        "First tenth, ms": figure(first.milliseconds),
        "Last tenth, ms": figure(last.milliseconds),
        "Slowest tenth over first": ratio(max(t.milliseconds for t in turns) / first.milliseconds),
        "Last loss": f"{last.losses[-1]:.1e}",
        "Growth of the peak, MB": f"{last.peak_megabytes - first.peak_megabytes:.1f}",
    }


def more_threads(files: Files, options: argparse.Namespace) -> Row:
    with Worker(OURS, files, 1) as one, Worker(OURS, files, options.threads) as many:
        for worker in one, many:
            worker.take_turn(1)
        rounds = [
            [worker.take_turn(FEWEST_STEPS, options.seconds).milliseconds for worker in (one, many)]
            for _ in range(options.rounds)
        ]
    slow, fast = map(statistics.median, zip(*rounds, strict=True))
    return {
        "One thread, ms": figure(slow),
        f"{options.threads} threads, ms": figure(fast),
        "Speed-up": ratio(slow / fast),
    }


def shared_cores(files: Files, options: argparse.Namespace) -> Row:
    """Takes means, because a median would hide the steps that wait for a core."""
    seconds = options.rounds * options.seconds
    with Worker(OURS, files, options.threads) as one, Worker(OURS, files, options.threads) as other:
        for worker in one, other:
            worker.take_turn(FEWEST_STEPS)
        alone = statistics.mean(one.take_turn(FEWEST_STEPS, seconds).times)
        for worker in one, other:
            worker.begin_turn(FEWEST_STEPS, seconds)
        shared = statistics.mean(one.finish_turn().times + other.finish_turn().times)
    return {
        "Alone, ms": figure(alone),
        "Beside another trainer, ms": figure(shared),
        "Slow-down (2x is fair)": ratio(shared / alone),
    }


# Each test, and its workloads by default.
TESTS: dict[str, tuple[Callable[[Files, argparse.Namespace], Row], list[str]]] = {
    "lengths": (new_lengths, ["minilm", "lora", "lstm"]),
    "padding": (padding, ["minilm", "lora"]),
    "long-run": (long_run, ["tiny", "mlp", "lenet"]),
    "threads": (more_threads, LARGE),
    "sharing": (shared_cores, ["tiny", "mlp", *LARGE]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", choices=TESTS, help="by default, all")
    parser.add_argument(
        "--workloads", nargs="+", choices=ALL_WORKLOADS, metavar="NAME", help="also wide cases"
    )
    parser.add_argument("--lengths", type=int, default=32, help="how many new ones")
    parser.add_argument("--steps", type=int, default=10_000, help="of the long run")
    add_options(parser, rounds=3, seconds=0.6)
    options = parse_options(parser)
    for test in options.tests or TESTS:
        measure, usual = TESTS[test]
        names = options.workloads or usual
        if measure is new_lengths:
            names = [name for name in names if "input_ids" in ALL_WORKLOADS[name].axes]
        if measure is padding:
            names = [name for name in names if "attention_mask" in ALL_WORKLOADS[name].axes]
        if names:
            print_table([{"Workload": name} | measure(prepared(name), options) for name in names])


if __name__ == "__main__":
    main()
