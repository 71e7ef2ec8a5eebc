"""A checker's findings, as text."""

from tests.campaign import usage
from tests.campaign.checker import Checker

_ROW = "{:<14}{:>8}{:>14}{:>14}{:>20}{:>10}{:>10}  {}"


def summary(checker: Checker) -> str:
    lines = [
        f"{checker.faults.total():,} faults: {_listed(checker.faults)}",
        f"Actors crashed: {_listed(checker.crashes)}",
        f"Events: {_listed(checker.counts)}",
        f"Dead letters: {_listed(checker.reasons)}",
        f"Keyed events overtaken: {_listed(checker.order.excused)}",
        *_usage(checker),
    ]
    for kind, details in checker.violations.items():
        lines.append(f"VIOLATION, {kind} ({len(details):,}): {'; '.join(details[:4])}")
    return "\n".join([*lines, "FAILED" if checker.violations else "PASSED"])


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


def _listed(counts) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "none"
