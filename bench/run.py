"""Times a training step of seven workloads beside PyTorch, JAX and ORT Training."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import chart
from files import ROOT, Files
from prepare import prepared
from race import Outcome, add_options, parse_options, race
from systems import SYSTEMS, System
from tables import figure, print_failures, print_table, ratio, step_times
from workloads import WORKLOADS

README_CHART = ROOT / "docs" / "speed.svg"


def speed_row(name: str, outcome: Outcome, systems: list[System], peak: float) -> dict[str, str]:
    row = {"Workload": name} | step_times(outcome, systems) | {"Speed-up": ratio(outcome.speed_up)}
    if ours := outcome.ours:
        gflops = Files(name).facts().flops / ours.milliseconds / 1e6
        row["Share of peak"] = f"{gflops / peak:.0%}"
        row["First step, ms"] = figure(ours.first_step_milliseconds)
    return row


def memory_row(name: str, outcome: Outcome) -> dict[str, str]:
    row = {"Workload": name}
    row |= {f"{s.title}, MB": f"{r.peak_megabytes:.0f}" for s, r in outcome.results.items()}
    if outcome.ours and outcome.peers:
        leanest = min(result.peak_megabytes for result in outcome.peers.values())
        row["Of the leanest peer"] = f"{outcome.ours.peak_megabytes / leanest:.2f}"
    return row


def print_report(outcomes: dict[str, Outcome], systems: list[System], threads: int) -> None:
    matmul = json.loads(
        subprocess.check_output(["matmul_bench", str(threads), systems[0].precision])
    )
    peak = matmul["peak"]
    rows = [speed_row(name, outcome, systems, peak) for name, outcome in outcomes.items()]
    speed_ups = [outcome.speed_up for outcome in outcomes.values()]
    if all(speed_ups):
        mean = statistics.geometric_mean(speed_ups)
        rows.append({"Workload": "Geometric mean", "Speed-up": ratio(mean)})
    print_table(rows)
    print_table([memory_row(name, outcome) for name, outcome in outcomes.items()])
    share = f"Share of the peak of {peak:.0f}"
    print_table(
        [
            {"Product": name, "GFLOP/s": f"{speed:.0f}", share: f"{speed / peak:.0%}"}
            for name, speed in matmul["products"].items()
        ]
    )
    print_failures(outcomes)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="by default, all")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, help="by default, all")
    parser.add_argument("--chart", type=Path, help="a run of everything draws docs/speed.svg")
    parser.add_argument(
        "--bf16", action="store_true", help="onnxtrain in bfloat16, and PyTorch in both precisions"
    )
    add_options(parser, rounds=5, seconds=0.6)
    options = parse_options(parser)
    if not (options.chart or options.workloads or options.systems or options.avx2 or options.bf16):
        options.chart = README_CHART
    possible = [name for name, s in SYSTEMS.items() if s.can_hold_to_avx2 or not options.avx2]
    options.systems = options.systems or possible
    if impossible := set(options.systems) - set(possible):
        parser.error(f"--avx2 does not apply to {', '.join(sorted(impossible))}")
    return options


def main() -> None:
    options = read_options()
    systems = [SYSTEMS[name] for name in options.systems]
    if options.bf16:
        in_16_bits = [n for n in options.systems if n in ("onnxtrain", "eager", "compile")]
        systems = [SYSTEMS[n].in_bfloat16() for n in in_16_bits] + [
            s for s in systems if not s.is_ours
        ]
    outcomes = {n: race(prepared(n), systems, options) for n in options.workloads or WORKLOADS}
    print_report(outcomes, systems, options.threads)
    if any(system.is_ours for outcome in outcomes.values() for system in outcome.failures):
        sys.exit(1)
    if options.chart and all(outcome.speed_up for outcome in outcomes.values()):
        chart.draw(outcomes, options.threads, options.chart)


if __name__ == "__main__":
    main()
