"""The guarantees that the conformance suite may expect of a transport."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

from eventbus._broker import SCHEMES, Broker


def _guarantee(default: bool, meaning: str) -> bool:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class Features:
    """What a transport can do. The defaults describe RabbitMQ.

    A test that needs a feature that is off is skipped. Where a call can ask for such a feature,
    the suite checks that it raises `ConfigError`.
    """

    in_process: bool = _guarantee(False, "publishers and queues in one process")
    topics: bool = _guarantee(True, "topics that reach every transient subscription")
    wildcards: bool = _guarantee(True, "patterns with wildcards")
    dots_in_words: bool = _guarantee(True, "words that hold a dot")
    groups: bool = _guarantee(True, "groups that collect a pattern's events")
    queues: bool = _guarantee(True, "point-to-point queues")
    sharing: bool = _guarantee(True, "several members in one group or queue")
    declares: bool = _guarantee(True, "declaring and deleting queues and groups")
    foreign_queues: bool = _guarantee(True, "queues that belong to somebody else")
    exchanges: bool = _guarantee(True, "named exchanges")
    properties: bool = _guarantee(True, "ids, headers and content types beside the body")
    ttl: bool = _guarantee(True, "events that expire")
    mandatory: bool = _guarantee(True, "word of an event that nobody listens to")
    retain: bool = _guarantee(False, "retained events")
    limits: bool = _guarantee(True, "limits on a queue")
    dead_letters: bool = _guarantee(True, "dead letters that the bus can read")
    parking: bool = _guarantee(True, "retries that wait outside the prefetch window")
    free_acks: bool = _guarantee(True, "acks in any order")
    prefetch: bool = _guarantee(True, "a prefetch window that the subscriber sets")
    ttl_step: float = 0.0
    """The broker rounds a ttl up to a multiple of this many seconds."""

    @classmethod
    def of(cls, broker: str | Broker | None, *, store: bool = False) -> Features:
        """What the transport for this broker can do, with or without a store on the bus."""
        if broker is None:
            return cls(in_process=True)
        broker = Broker(broker) if isinstance(broker, str) else broker
        scheme = SCHEMES[broker._scheme]
        return cls(foreign_queues=scheme.foreign_queues, **scheme.conformance(broker, store))


GUARANTEES = {one.name: one.metadata["meaning"] for one in fields(Features) if one.metadata}
GUARANTEES["remote"] = "a broker that several buses reach"
GUARANTEES["partitions"] = "groups whose members share partitions"
