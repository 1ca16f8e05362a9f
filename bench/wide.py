"""Times many models and shapes beside PyTorch eager, and prints the worst first."""

import argparse
import sys
from fnmatch import fnmatch

from prepare import prepared
from race import add_options, parse_options, race
from systems import EAGER, OURS
from tables import print_failures, print_table, ratio, step_times
from wide_workloads import WIDE_WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"The cases are {', '.join(WIDE_WORKLOADS)}."
    )
    parser.add_argument("cases", nargs="*", default=["*"], help="names, or patterns as '*-eval'")
    add_options(parser, rounds=3, seconds=0.3)
    options = parse_options(parser)
    names = [name for name in WIDE_WORKLOADS if any(fnmatch(name, p) for p in options.cases)]
    if unknown := [p for p in options.cases if not any(fnmatch(name, p) for name in names)]:
        parser.error(f"no case matches {', '.join(unknown)}. {parser.epilog}")

    systems = [OURS, EAGER]
    outcomes = {name: race(prepared(name), systems, options) for name in names}
    worst_first = sorted(outcomes.items(), key=lambda item: item[1].speed_up or 0)
    print_table(
        [
            {"Case": name} | step_times(outcome, systems) | {"Speed-up": ratio(outcome.speed_up)}
            for name, outcome in worst_first
        ]
    )
    print_failures(outcomes)
    sys.exit(any(outcome.failures for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
