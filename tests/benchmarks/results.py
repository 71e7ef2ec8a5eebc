"""What a run found: each round's figures, the verdicts on them, and the file that keeps both."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.benchmarks.comparison import Comparison, Figures, Target, more_is_better

Rounds = dict[str, list[Figures]]  # By contender's label.

IDEAL = "the ideal"


class Verdict(NamedTuple):
    """A figure over the rounds: a ratio to `against`, or absolute if that is None."""

    figure: str
    against: str | None
    median: float
    min: float
    max: float
    goal: float | None = None
    met: bool | None = None

    @property
    def bound(self) -> str:
        return f"{'at least' if more_is_better(self.figure) else 'at most'} {self.goal:,.10g}"


class Result(NamedTuple):
    """One comparison. `machine` says where and how it was run."""

    title: str
    machine: str
    rounds: Rounds
    verdicts: list[Verdict]
    errors: dict[str, str]

    def medians(self) -> dict[str, Figures]:
        return {
            label: {figure: median(each[figure] for each in measured) for figure in measured[0]}
            for label, measured in self.rounds.items()
        }

    @property
    def round_count(self) -> int:
        return max(map(len, self.rounds.values()), default=0)


def judge(comparison: Comparison, rounds: Rounds) -> Iterator[Verdict]:
    """Ratios are taken within each round, so that a noisy minute hits both sides."""
    judged = comparison.targets or comparison.peers or comparison.beside
    if not judged or comparison.product.label not in rounds:
        return
    targets = {target.figure: target for target in comparison.targets} or {"rate": None}
    for figure, target in targets.items():
        values = {label: [each[figure] for each in measured] for label, measured in rounds.items()}
        ours = values[comparison.product.label]
        peers = [peer.label for peer in comparison.peers]
        best = None
        if target and target.ideal:
            yield _verdict(figure, IDEAL, [value / target.ideal for value in ours], target)
        elif target and not peers:
            yield _verdict(figure, None, ours, target)
        elif target and all(peer in values for peer in peers):
            best = (max if more_is_better(figure) else min)(
                peers, key=lambda peer: median(values[peer])
            )
        for label, _, _ in comparison.peers + comparison.beside:
            if label in values:
                ratios = [a / b for a, b in zip(ours, values[label], strict=True)]
                yield _verdict(figure, label, ratios, target if label == best else None)


def _verdict(
    figure: str, against: str | None, values: list[float], target: Target | None
) -> Verdict:
    verdict = Verdict(figure, against, median(values), min(values), max(values))
    if target is None:
        return verdict
    met = (
        verdict.median >= target.bound if more_is_better(figure) else verdict.median <= target.bound
    )
    return verdict._replace(goal=target.bound, met=met)


def save(results: Mapping[str, Result], path: Path) -> None:
    plain = {
        name: result._asdict() | {"verdicts": [verdict._asdict() for verdict in result.verdicts]}
        for name, result in results.items()
    }
    path.write_text(json.dumps({"results": plain}, indent=2))


def load(paths: Iterable[Path]) -> dict[str, Result]:
    """Where two files hold the same comparison, the later one counts."""
    results = {}
    for path in paths:
        try:
            for name, plain in json.loads(path.read_text())["results"].items():
                verdicts = [Verdict(**verdict) for verdict in plain["verdicts"]]
                results[name] = Result(**plain | {"verdicts": verdicts})
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(f"{path} is not a file that --json wrote") from None
    return results
