"""Draws the README's chart: a bar for each workload's speed-up over its fastest peer."""

from pathlib import Path

from race import Outcome
from tables import figure

WIDTH, TOP, ROW = 720, 44, 30
BARS_LEFT, LONGEST_BAR = 112, 340

# The background is opaque, so that the text can be read on a dark page too.
HEADER = """\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" \
font-family="sans-serif" font-size="14" fill="#1f2328">
<title>{title}</title>
<rect width="100%" height="100%" rx="6" fill="#fff"/>
<text x="12" y="26" font-weight="bold">{title}</text>"""


def bar(name: str, outcome: Outcome, top: int, scale: float) -> str:
    peer, length, baseline = outcome.fastest_peer, round(outcome.speed_up * scale), top + 15
    ours, theirs = figure(outcome.ours.milliseconds), figure(outcome.results[peer].milliseconds)
    label_left = BARS_LEFT + max(length, round(scale)) + 8
    return (
        f'<text x="{BARS_LEFT - 8}" y="{baseline}" text-anchor="end">{name}</text>\n'
        f'<rect x="{BARS_LEFT}" y="{top}" width="{length}" height="20" fill="#4c9be8"/>\n'
        f'<text x="{label_left}" y="{baseline}" font-weight="bold">{outcome.speed_up:.1f}x</text>\n'
        f'<text x="{label_left + 46}" y="{baseline}" font-size="12" fill="#59636e">'
        f"{ours} ms; {peer.title} {theirs} ms</text>"
    )


def parity_line(bottom: int, scale: float) -> str:
    x = BARS_LEFT + round(scale)
    return (
        f'<path d="M{x} {TOP - 5}V{bottom}" stroke="#1f2328" stroke-dasharray="3"/>\n'
        f'<text x="{x}" y="{bottom + 14}" font-size="12" text-anchor="middle">fastest peer</text>'
    )


def draw(outcomes: dict[str, Outcome], threads: int, path: Path) -> None:
    scale = LONGEST_BAR / max(1, *(outcome.speed_up for outcome in outcomes.values()))
    bottom = TOP + ROW * len(outcomes)
    title = f"Training speed over the fastest peer, in float32 on {threads} threads"
    parts = [HEADER.format(width=WIDTH, height=bottom + 26, title=title)]
    for row, (name, outcome) in enumerate(outcomes.items()):
        parts.append(bar(name, outcome, TOP + ROW * row, scale))
    path.write_text("\n".join([*parts, parity_line(bottom, scale), "</svg>\n"]))
