"""A bus while it runs: its life cycle, publishing, subscribing, and the queues that it knows."""

from typing import NamedTuple

from eventbus._runtime.publish import Publisher
from eventbus._runtime.runtime import Runtime
from eventbus._runtime.subscribe import Subscriber


class Core(NamedTuple):
    """The parts of one bus that requests, streams, bridges and telemetry are built on."""

    runtime: Runtime
    publisher: Publisher
    subscriber: Subscriber
