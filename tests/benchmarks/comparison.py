"""What a benchmark is made of. Each module in `areas` lists its own in `COMPARISONS`."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Figures = dict[str, float]

# Every figure that a measurement may return, with its unit and format.
UNITS = {
    "rate": "{:,.0f}/s",
    "cpu": "{:,.1f} µs CPU/event",
    "median": "{:,.0f} µs median",
    "p99": "{:,.0f} µs p99",
    "load": "{:.2f}% of a core",
    "memory": "{:,.1f} MB added",
    "resident": "{:,.0f} MB resident",
    "seconds": "{:,.3f} s",
}


class Setting(NamedTuple):
    """What one measurement gets: how many events, an empty folder, and an empty broker's URL."""

    events: int
    folder: Path
    url: str | None


class Contender(NamedTuple):
    """`measure` runs in a new process. A slow contender gets fewer events, for a like duration."""

    label: str
    measure: Callable[[Setting], Figures]
    events: int


class Target(NamedTuple):
    """A bound on the product's figure, as a multiple of the best peer's or of `ideal`.

    With neither, the bound is on the figure itself. It is a floor for "rate", else a ceiling.
    """

    bound: float
    figure: str = "rate"
    ideal: float | None = None

    @property
    def is_floor(self) -> bool:
        return self.figure == "rate"


class Comparison(NamedTuple):
    """`peers` set the targets; those `beside` are only reported, on the last target's figure.

    `broker` names a provider in `brokers.py`. `leaves` is the share of the events, 0 or 1, that
    RabbitMQ must hold afterwards, which catches a contender that skips part of the work.
    """

    name: str
    title: str
    product: Contender
    targets: tuple[Target, ...]
    peers: tuple[Contender, ...] = ()
    beside: tuple[Contender, ...] = ()
    broker: str | None = None
    leaves: int | None = None
    max_rounds: int | None = None

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return (self.product, *self.peers, *self.beside)


def discover() -> dict[str, Comparison]:
    """All comparisons, by their full names: `area.name`."""
    areas = importlib.import_module(f"{__package__}.areas")
    return {
        f"{area.name}.{comparison.name}": comparison
        for area in pkgutil.iter_modules(areas.__path__)
        for comparison in importlib.import_module(f"{areas.__name__}.{area.name}").COMPARISONS
    }
