"""The parts of one bus, for the features that are built on them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from eventbus._codecs import Format
    from eventbus._runtime.lifecycle import Engine
    from eventbus._runtime.publish import Publisher
    from eventbus._runtime.subscribe import Subscriber


class Core(NamedTuple):
    """Requests, streams, bridges and telemetry need nothing else of a bus."""

    name: str | None
    codec: Format
    engine: Engine
    publisher: Publisher
    subscriber: Subscriber
