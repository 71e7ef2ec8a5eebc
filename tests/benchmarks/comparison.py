"""What a benchmark is made of. Each module in `areas` lists its own in `COMPARISONS`."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Figures = dict[str, float]


class Unit(NamedTuple):
    """A figure's format, the words that follow it, and the heading of its column."""

    format: str
    words: str
    heading: str

    def say(self, value: float) -> str:
        return f"{value:{self.format}}{self.words}"


# Every figure that a measurement may return.
UNITS = {
    "rate": Unit(",.0f", "/s", "events/s"),
    "bandwidth": Unit(",.0f", " MB/s", "MB/s"),
    "median": Unit(",.0f", " µs median", "median µs"),
    "p99": Unit(",.0f", " µs p99", "p99 µs"),
    "cpu": Unit(",.1f", " µs CPU/event", "CPU µs"),
    "broker": Unit(",.1f", " µs in broker", "broker's CPU µs"),
    "memory": Unit(",.1f", " MB added", "MB added"),
    "resident": Unit(",.0f", " MB resident", "MB resident"),
    "peak": Unit(",.0f", " MB at peak", "MB at peak"),
    "load": Unit(".2f", "% of a core", "% of a core"),
    "statements": Unit(".1f", " statements/s", "statements/s"),
    "seconds": Unit(",.3f", " s", "seconds"),
}

# The comparisons that `headline` names on the command line, with their labels in the chart.
HEADLINE = {
    "local.json": "In-process, JSON",
    "local.reference": "In-process, by reference",
    "rabbitmq.publish": "RabbitMQ confirmed publish",
    "rabbitmq.consume": "RabbitMQ consume",
    "mqtt.publish-5": "MQTT 5 publish",
    "mqtt.consume-5": "MQTT 5 consume",
    "rabbitmq.round-trip": "RabbitMQ round trip",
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


def more_is_better(figure: str) -> bool:
    return figure == "rate"


class Comparison(NamedTuple):
    """`peers` set the targets; those `beside` are only reported, with their ratios.

    `variants` do the work at another size or in another setting, so they get no ratio.
    `broker` names a provider in `brokers.py`. `leaves` is the share of the events, 0 or 1, that
    RabbitMQ must hold afterwards, which catches a contender that skips part of the work.
    """

    name: str
    title: str
    product: Contender
    targets: tuple[Target, ...]
    peers: tuple[Contender, ...] = ()
    beside: tuple[Contender, ...] = ()
    variants: tuple[Contender, ...] = ()
    broker: str | None = None
    leaves: int | None = None
    max_rounds: int | None = None

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return (self.product, *self.peers, *self.beside, *self.variants)


def discover() -> dict[str, Comparison]:
    """All comparisons, by their full names: `area.name`."""
    areas = importlib.import_module(f"{__package__}.areas")
    return {
        f"{area.name}.{comparison.name}": comparison
        for area in pkgutil.iter_modules(areas.__path__)
        for comparison in importlib.import_module(f"{areas.__name__}.{area.name}").COMPARISONS
    }
