"""The guarantees that the conformance suite may expect of a transport."""

from __future__ import annotations

from dataclasses import dataclass

from eventbus._broker import SCHEMES, Broker


@dataclass(frozen=True, kw_only=True)
class Features:
    """What a transport can do. The defaults describe RabbitMQ.

    A test that needs a feature that is off is skipped. Where a call can ask for such a feature,
    the suite checks that it raises `ConfigError`.
    """

    in_process: bool = False
    topics: bool = True
    wildcards: bool = True
    dots_in_words: bool = True
    groups: bool = True
    queues: bool = True
    sharing: bool = True
    declares: bool = True
    foreign_queues: bool = True
    exchanges: bool = True
    properties: bool = True
    ttl: bool = True
    mandatory: bool = True
    retain: bool = False
    limits: bool = True
    dead_letters: bool = True
    parking: bool = True
    free_acks: bool = True
    prefetch: bool = True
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


GUARANTEES = {
    "in_process": "publishers and queues in one process",
    "remote": "a broker that several buses reach",
    "topics": "topics that reach every transient subscription",
    "wildcards": "patterns with wildcards",
    "dots_in_words": "words that hold a dot",
    "groups": "groups that collect a pattern's events",
    "queues": "point-to-point queues",
    "sharing": "several members in one group or queue",
    "declares": "declaring and deleting queues and groups",
    "foreign_queues": "queues that belong to somebody else",
    "exchanges": "named exchanges",
    "properties": "ids, headers and content types beside the body",
    "ttl": "events that expire",
    "mandatory": "word of an event that nobody listens to",
    "retain": "retained events",
    "limits": "limits on a queue",
    "dead_letters": "dead letters that the bus can read",
    "parking": "retries that wait outside the prefetch window",
    "free_acks": "acks in any order",
    "prefetch": "a prefetch window that the subscriber sets",
}
