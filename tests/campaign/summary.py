"""A checker's findings, as text."""

from tests.campaign import usage
from tests.campaign.checker import Checker

_ROW = "{:<14}{:>8}{:>14}{:>14}{:>20}{:>10}{:>10}  {}"


def summary(checker: Checker) -> str:
    lines = [
        f"{checker.faults.total():,} faults: {listed(checker.faults)}",
        f"Actors crashed: {listed(checker.crashes)}",
        f"Events: {listed(checker.counts)}",
        f"Dead letters: {listed(checker.reasons)}",
        f"Keyed events overtaken: {listed(checker.order.excused)}",
        f"Stalls reported: {listed(checker.progress.reports)}",
        *_usage(checker),
    ]
    return "\n".join(lines + verdict_of(checker.violations))


def verdict_of(violations: dict[str, list[str]]) -> list[str]:
    lines = [
        f"VIOLATION, {kind} ({len(details):,}): {'; '.join(details[:4])}"
        for kind, details in violations.items()
    ]
    return [*lines, "FAILED" if violations else "PASSED"]


def _usage(checker: Checker) -> list[str]:
    rows = []
    for name, life in sorted(checker.lives.items()):
        if len(life.samples) >= 5:
            pairs = zip(*usage.early_and_late(life.samples), strict=True)
            cells = [f"{round(early, 1):,} → {round(late, 1):,}" for early, late in pairs]
            verdict = "grew" if usage.growth(life.samples) else "flat"
            if life.age < usage.SHORTEST_LIFE:
                verdict = "too young to judge"
            rows.append((life.age, _ROW.format(name, f"{life.age:.0f} s", *cells, verdict)))
    long_lived = min(usage.SHORTEST_LIFE, max(rows, default=[0])[0] / 3)
    heading = _ROW.format(
        "Early → late", "life", "resident MB", "heap MB", *usage.Usage._fields[2:], ""
    ).rstrip()
    return [heading, *(row for age, row in rows if age >= long_lived)] if rows else []


def listed(counts) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common() if count) or "none"
