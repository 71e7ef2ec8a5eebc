"""From each round's figures to verdicts and text."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from tests.benchmarks.comparison import UNITS, Comparison, Figures, Target

Rounds = dict[str, list[Figures]]  # By contender's label.


class Verdict(NamedTuple):
    """A figure over the rounds: a ratio to `against`, or absolute if that is None."""

    figure: str
    against: str | None
    median: float
    min: float
    max: float
    target: str | None
    met: bool | None


def judge(comparison: Comparison, rounds: Rounds) -> Iterator[Verdict]:
    """Ratios are taken within each round, so that a noisy minute hits both sides."""
    if comparison.product.label not in rounds or not comparison.targets:
        return
    for target in comparison.targets:
        figures = {
            label: [each[target.figure] for each in measured] for label, measured in rounds.items()
        }
        ours = figures[comparison.product.label]
        peers = [peer.label for peer in comparison.peers if peer.label in figures]
        if target.ideal:
            yield _verdict(target, "the ideal", [value / target.ideal for value in ours])
        elif not comparison.peers:
            yield _verdict(target, None, ours)
        elif len(peers) == len(comparison.peers):
            best = (max if target.is_floor else min)(peers, key=lambda p: median(figures[p]))
            yield _verdict(target, best, _ratios(ours, figures[best]))
    for label in (other.label for other in comparison.beside if other.label in figures):
        verdict = _verdict(target, label, _ratios(ours, figures[label]))
        yield verdict._replace(target=None, met=None)


def _ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def _verdict(target: Target, against: str | None, values: list[float]) -> Verdict:
    middle = median(values)
    met = middle >= target.bound if target.is_floor else middle <= target.bound
    bound = f"{'at least' if target.is_floor else 'at most'} {target.bound:g}"
    return Verdict(target.figure, against, middle, min(values), max(values), bound, met)


def render(rounds: Rounds, verdicts: list[Verdict]) -> Iterator[str]:
    for label, measured in rounds.items():
        cells = (
            UNITS[figure].format(median(each[figure] for each in measured))
            for figure in measured[0]
        )
        yield f"  {label:<34}" + "".join(f"{cell:>24}" for cell in cells)
    for verdict in verdicts:
        spread = f"({verdict.min:.2f} to {verdict.max:.2f})"
        if verdict.against:
            line = f"  {verdict.figure}: {verdict.median:.2f}x {spread} of {verdict.against}"
        else:
            line = f"  {verdict.figure}: {UNITS[verdict.figure].format(verdict.median)} {spread}"
        if verdict.target:
            line += f"; target {verdict.target}: {'met' if verdict.met else 'MISSED'}"
        yield line
