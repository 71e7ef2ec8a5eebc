"""Results as text for a terminal, and as the tables of docs/benchmarks.md."""

from collections.abc import Iterable, Iterator, Mapping

from tests.benchmarks.comparison import HEADLINE, UNITS
from tests.benchmarks.results import IDEAL, Result, Verdict


def text(result: Result) -> Iterator[str]:
    for label, figures in result.medians().items():
        cells = (UNITS[figure].say(value) for figure, value in figures.items())
        yield f"  {label:<34}" + "".join(f"{cell:>22}" for cell in cells)
    for verdict in result.verdicts:
        spread = f"({verdict.min:.2f} to {verdict.max:.2f})"
        if verdict.against:
            line = f"  {verdict.figure}: {verdict.median:.2f}x {spread} of {verdict.against}"
        else:
            line = f"  {verdict.figure}: {UNITS[verdict.figure].say(verdict.median)} {spread}"
        if verdict.goal is not None:
            line += f"; target {verdict.bound}: {'met' if verdict.met else 'MISSED'}"
        yield line
    for label, error in result.errors.items():
        yield f"  {label} FAILED: {error}"


def markdown(results: Mapping[str, Result]) -> Iterator[str]:
    for heading, table in _SECTIONS.items():
        chosen = [result for name, result in results.items() if _section(name, result) == heading]
        if chosen:
            yield from (f"## {heading}", "", *table(chosen), "")
    runs: dict[tuple[str, int], list[str]] = {}
    for name, result in results.items():
        runs.setdefault((result.machine, result.round_count), []).append(f"`{name}`")
    yield from ("## Runs", "")
    rows = ([machine, str(rounds), ", ".join(names)] for (machine, rounds), names in runs.items())
    yield from _table(["setting", "rounds", "comparisons"], rows)


def ratio(value: float) -> str:
    return f"{value:.{0 if value >= 20 else 1 if value >= 5 else 2}f}"


def _section(name: str, result: Result) -> str:
    if any(verdict.against is None and verdict.figure == "median" for verdict in result.verdicts):
        return "Latency from a commit"
    if any(verdict.against is None for verdict in result.verdicts):
        return "Memory, idle load and recovery"
    if any(verdict.figure == "median" for verdict in result.verdicts):
        return "Latency"
    if name in HEADLINE:
        return "Throughput"
    return "Growth" if name.startswith("scale.") else "Throughput of other features"


def _in_columns(results: list[Result]) -> Iterator[str]:
    """A row for each contender. A ratio is the first row's figure over that row's."""
    measured = {f for result in results for figures in result.medians().values() for f in figures}
    columns = [figure for figure in UNITS if figure in measured]
    judged = any(result.verdicts for result in results)
    rows = []
    for result in results:
        several = len({verdict.figure for verdict in result.verdicts}) > 1
        ideal = [IDEAL] if any(verdict.against == IDEAL for verdict in result.verdicts) else []
        medians = result.medians()
        for number, label in enumerate([*medians, *ideal, *result.errors]):
            figures = medians.get(label, {})
            row = ["" if number else _title(result), _label(result, label)]
            row += [format(figures[f], UNITS[f].format) if f in figures else "" for f in columns]
            verdicts = [verdict for verdict in result.verdicts if verdict.against == label]
            if judged:
                row.append("; ".join(_named(v, several) + _spread(v) for v in verdicts))
                goals = (v for v in verdicts if v.goal is not None)
                row.append("; ".join(_named(v, several) + _goal(v, v.bound) for v in goals))
            rows.append(row)
    headings = ["work", "by" if judged else "size", *(UNITS[f].heading for f in columns)]
    return _table(headings + (["ratio", "goal"] if judged else []), rows)


def _in_words(results: list[Result]) -> Iterator[str]:
    """For comparisons that share few figures, and whose goals are on the figures themselves."""
    rows = []
    for result in results:
        goals = "; ".join(_goal(v, v.bound + UNITS[v.figure].words) for v in result.verdicts)
        medians = result.medians()
        for number, label in enumerate([*medians, *result.errors]):
            words = ", ".join(UNITS[f].say(value) for f, value in medians.get(label, {}).items())
            row = [_title(result), _label(result, label), words, goals]
            rows.append(["", *row[1:3], ""] if number else row)
    return _table(["work", "case", "figures", "goal"], rows)


def _title(result: Result) -> str:
    return result.title[0].upper() + result.title[1:]


def _label(result: Result, label: str) -> str:
    return f"{label}: **failed**" if label in result.errors else label


def _named(verdict: Verdict, several: bool) -> str:
    return f"{verdict.figure} " if several else ""


def _spread(verdict: Verdict) -> str:
    return f"{ratio(verdict.median)} ({ratio(verdict.min)} to {ratio(verdict.max)})"


def _goal(verdict: Verdict, bound: str) -> str:
    return f"{bound}: {'met' if verdict.met else '**missed**'}"


def _table(headings: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    for row in (headings, ["---"] * len(headings), *rows):
        yield "|" + "".join(f" {cell} |" if cell else " |" for cell in row)


_SECTIONS = {
    "Throughput": _in_columns,
    "Latency": _in_columns,
    "Latency from a commit": _in_words,
    "Growth": _in_columns,
    "Memory, idle load and recovery": _in_words,
    "Throughput of other features": _in_columns,
}
