"""The headline ratios as an SVG: for each, its median, its range and its goal."""

import math
from collections.abc import Iterator, Mapping
from html import escape
from typing import NamedTuple

from tests.benchmarks.comparison import HEADLINE, more_is_better
from tests.benchmarks.report import ratio
from tests.benchmarks.results import Result

WIDTH, LEFT, RIGHT = 860, 290, 660  # The plot lies between LEFT and RIGHT.
TOP, ROW = 72, 44

# It paints its own ground, so it stays readable where the page's theme is not the system's.
_STYLE = """
text { font: 14px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 16px; font-weight: 600 } .small { font-size: 12px; fill: #59636e }
.ground { fill: #ffffff; stroke: #d1d9e0 } .grid { stroke: #e4e8ec } .par { stroke: #818b98 }
.goal { stroke: #1f2328; stroke-width: 2 } .range { stroke-width: 3 }
.met { fill: #0969da; stroke: #0969da } .missed { fill: #bc4c00; stroke: #bc4c00 }
text.met, text.missed { stroke: none }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .small { fill: #9198a1 } .ground { fill: #0d1117; stroke: #3d444d }
  .grid { stroke: #262c36 } .goal { stroke: #f0f6fc }
  .met { fill: #58a6ff; stroke: #58a6ff } .missed { fill: #f0883e; stroke: #f0883e }
}
"""


class Row(NamedTuple):
    """Speeds as multiples of the peer's, so that more is better in every row."""

    work: str
    peer: str
    least: float
    median: float
    most: float
    goal: float
    met: bool


def rows(results: Mapping[str, Result]) -> Iterator[Row]:
    for name, work in HEADLINE.items():
        for verdict in results[name].verdicts if name in results else ():
            if verdict.goal is None:
                continue
            values = (verdict.min, verdict.median, verdict.max, verdict.goal)
            if more_is_better(verdict.figure):
                yield Row(work, verdict.against, *values, verdict.met)
            else:
                most, median, least, goal = (1 / value for value in values)
                label = f"{work}, {verdict.figure}"
                yield Row(label, verdict.against, least, median, most, goal, verdict.met)


def chart(results: Mapping[str, Result]) -> str:
    drawn = list(rows(results))
    if not drawn:
        raise ValueError("the chart needs both sides of a comparison that `headline` names")
    ends = [1, *(value for row in drawn for value in (row.least, row.most, row.goal))]
    low, high = math.floor(math.log2(min(ends)) - 0.1), math.ceil(math.log2(max(ends)) + 0.1)

    def x(value: float) -> str:
        return f"{LEFT + (math.log2(value) - low) / (high - low) * (RIGHT - LEFT):.1f}"

    shown = [result for name, result in results.items() if name in HEADLINE]
    notes = [
        "A log scale; further right is faster. A round trip's speed is the peer's time over ours.",
        *dict.fromkeys(f"{result.machine}, rounds {result.round_count}" for result in shown),
    ]
    bottom = TOP + ROW * len(drawn)
    height = bottom + 38 + 18 * len(notes)
    title = "The speed of eventbus, as a multiple of its peer's"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}">',
        f"<title>{title}</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="ground" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6"/>',
        _text(20, 30, title, "title"),
        _text(20, 50, "Dot: the median. Line: the least to the greatest. Bar: the goal.", "small"),
    ]
    for value in (2**power for power in range(low, high + 1)):
        parts.append(_line(x(value), TOP, x(value), bottom, "par" if value == 1 else "grid"))
        parts.append(_text(x(value), bottom + 16, f"{value:g}\u00d7", "small", "middle"))
    for number, row in enumerate(drawn):
        y, outcome = TOP + ROW * number + ROW // 2, "met" if row.met else "missed"
        parts += [
            _text(20, y - 2, row.work),
            _text(20, y + 14, f"beside {row.peer}", "small"),
            _line(x(row.goal), y - 12, x(row.goal), y + 12, "goal"),
            _line(x(row.least), y, x(row.most), y, f"range {outcome}"),
            f'<circle class="{outcome}" cx="{x(row.median)}" cy="{y}" r="4.5"/>',
            _text(RIGHT + 24, y - 2, f"{ratio(row.median)}\u00d7"),
            _text(RIGHT + 24, y + 14, f"{ratio(row.least)} to {ratio(row.most)}", "small"),
            _text(WIDTH - 20, y - 2, outcome, outcome, "end"),
            _text(WIDTH - 20, y + 14, f"goal {row.goal:g}\u00d7", "small", "end"),
        ]
    parts += [_text(20, bottom + 42 + 18 * n, note, "small") for n, note in enumerate(notes)]
    return "\n".join([*parts, "</svg>", ""])


def _text(x: object, y: object, words: str, style: str = "", anchor: str = "start") -> str:
    return f'<text class="{style}" x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def _line(x1: object, y1: object, x2: object, y2: object, style: str) -> str:
    return f'<line class="{style}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'
