"""Times Module and Optimizer beside Trainer and beside ORT Training, on ORT's own artifacts."""

import argparse
import math
import statistics

from prepare import prepared
from race import add_options, parse_options, race
from systems import MODULE, OURS, SYSTEMS
from tables import print_failures, print_table, ratio, step_times
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="by default, all")
    add_options(parser, rounds=5, seconds=0.6)
    options = parse_options(parser)
    systems = [OURS, MODULE, SYSTEMS["ort"]]
    outcomes = {n: race(prepared(n), systems, options) for n in options.workloads or WORKLOADS}
    rows, speed_ups = [], []
    for name, outcome in outcomes.items():
        times = {system: result.milliseconds for system, result in outcome.results.items()}
        trainer, module, ort = (times.get(system, math.nan) for system in systems)
        speed_ups.append(ort / module)
        ratios = {"Module over Trainer": f"{module / trainer - 1:+.0%}"}
        ratios["Speed-up over ORT"] = ratio(speed_ups[-1])
        rows.append({"Workload": name} | step_times(outcome, systems) | ratios)
    mean = statistics.geometric_mean(speed_ups)
    print_table([*rows, {"Workload": "Geometric mean", "Speed-up over ORT": ratio(mean)}])
    print_failures(outcomes)


if __name__ == "__main__":
    main()
