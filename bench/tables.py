"""Prints the benchmarks' Markdown."""

from collections.abc import Iterable

from race import Outcome
from systems import System

MISSING = "-"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}x"


def step_times(outcome: Outcome, systems: Iterable[System]) -> dict[str, str]:
    times = {system: figure(result.milliseconds) for system, result in outcome.results.items()}
    return {f"{system.title}, ms": times.get(system, "fails") for system in systems}


def print_table(rows: list[dict[str, str]]) -> None:
    """Each row maps headings to cells."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    print(f"| {' | '.join(headings)} |\n|{'-|' * len(headings)}")
    for row in rows:
        print(f"| {' | '.join(row.get(heading, MISSING) for heading in headings)} |")
    print(flush=True)


def print_failures(outcomes: dict[str, Outcome]) -> None:
    for name, outcome in outcomes.items():
        for system, reason in outcome.failures.items():
            print(f"- {system.title} fails on {name}: {reason}")
