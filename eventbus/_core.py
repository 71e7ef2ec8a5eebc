"""The parts of one bus, for the features that are built on them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from eventbus._codecs import Format
    from eventbus._life._engine import Engine
    from eventbus._publishing._publisher import Publisher
    from eventbus._subscribing._subscriber import Subscriber


class Core(NamedTuple):
    """Requests, streams, bridges and telemetry need nothing else of a bus."""

    name: str | None
    codec: Format
    engine: Engine
    publisher: Publisher
    subscriber: Subscriber
