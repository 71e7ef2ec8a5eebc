"""The ladder: the queues in which delayed events wait on RabbitMQ, with no plugin. No I/O.

An event expires only at the head of its queue, so each queue has one fixed TTL, of 2ⁿ steps. A
delay is a number of steps, and the event has a header for each of its bits that is set.

    level n     a headers exchange, and a queue that is bound to it for the header of bit n.
                With that header, the event waits there and is dead-lettered to level n - 1.
                Without it, it goes there at once, as that is the alternate exchange.
    the end     a fanout, bound to the event's own exchange, which routes it by its untouched key

The queues are quorum queues, since only those keep a dead letter until its next queue has it. They
also wait for one that no queue takes, so every event goes to a sink as well, which drops it.
Brokers store these names and arguments, so they never change.
"""

import math
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from actors.model import Delayed, Outgoing, Target, ToQueue, ToRetry
from eventbus.transports._amqp_common import DELAY_BITS
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._frames import AmqpCall
from eventbus.transports.amqp._topology import AT_LEAST_ONCE, QUORUM, shortened

PREFIX = "eventbus.delay."
SINK = f"{PREFIX}sink"
MISSING = "Import the definitions of bus.topology() again, or give the bus database=."
LEVELS = len(DELAY_BITS)
_STEP_MS = 125
_DEFAULT = "amq.default"


class LadderBinding(NamedTuple):
    """One binding of a ladder."""

    source: str
    destination: str
    destination_type: str
    arguments: dict[str, Any]


class Ladder(NamedTuple):
    """The lowest levels of the ladder that ends at one exchange. "" is the default exchange."""

    exchange: str
    levels: int = LEVELS

    @property
    def top(self) -> str:
        """The exchange to publish to."""
        return self._name(self.levels - 1)

    @property
    def pattern(self) -> str:
        """A regular expression for its names, apart from the sink's."""
        return re.escape(self._name(-1)).replace("due", "[0-9a-z]+", 1)

    def exchanges(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """The name, type and arguments of each exchange."""
        yield self._name(-1), "fanout", {}
        for level in range(self.levels):
            yield self._name(level), "headers", {"alternate-exchange": self._name(level - 1)}

    def queues(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The name and arguments of each queue."""
        yield SINK, QUORUM | {"x-max-length": 0}
        if not self.exchange:  # The default exchange takes no binding, only dead letters.
            yield self._name(-1), _waiting(0, "")
        for level in range(self.levels):
            yield self._name(level), _waiting(_STEP_MS << level, self._name(level - 1))

    def bindings(self) -> Iterator[LadderBinding]:
        """The ladder's bindings, from its end upwards."""
        end = self._name(-1)
        if self.exchange:
            yield LadderBinding(end, self.exchange, "exchange", {})
        yield LadderBinding(end, SINK if self.exchange else end, "queue", {})
        for level in range(self.levels):
            match = {"x-match": "all", DELAY_BITS[level]: 1}
            yield LadderBinding(self._name(level), self._name(level), "queue", match)

    def ensure(self, mode: str) -> list[AmqpCall]:
        """The calls that declare the ladder or check that it exists, by the `topology` option."""
        if mode != "declare":
            # A level with no queue would let events through early.
            return [_frames.find_queue(name) for name, _ in self.queues() if mode == "verify"]
        calls = [_frames.declare_exchange(*one[:2], arguments=one[2]) for one in self.exchanges()]
        calls += (_frames.declare_queue(*one, exclusive=False) for one in self.queues())
        return calls + [
            _frames.bind_queue(destination, source, "", arguments)
            if kind == "queue"
            else _frames.bind_exchange(destination, source)
            for source, destination, kind, arguments in self.bindings()
        ]

    def _name(self, level: int) -> str:
        wait = "due" if level < 0 else f"{_STEP_MS << level}ms"
        return f"{PREFIX}{wait}.{shortened(self.exchange, 200) or _DEFAULT}"


def final_target(target: Target) -> Target:
    """Where an event goes after any wait in a ladder. A deferred one goes back to its queue."""
    if isinstance(target, Delayed):
        return target.target
    return ToQueue(target.queue) if isinstance(target, ToRetry) and target.deferred else target


def final_exchange(name: str) -> str:
    """Map a ladder's exchange to the one at which the ladder ends. Other names are unchanged."""
    if not name.startswith(PREFIX):
        return name
    exchange = name.removeprefix(PREFIX).partition(".")[2]
    return "" if exchange == _DEFAULT else exchange


def levels_for(outgoing: Outgoing) -> int:
    """How many levels an event needs, if any. It is the same whenever it is sent."""
    target = outgoing.target
    if isinstance(target, Delayed):
        return min(_steps(target.due - (outgoing.message.time or 0)).bit_length(), LEVELS)
    if isinstance(target, ToRetry) and target.deferred:
        return _steps(target.delay).bit_length()
    return 0


def seconds_left(target: Delayed | ToRetry) -> float:
    """How long an event that is sent now has to wait."""
    return max(target.due - time.time(), 0) if isinstance(target, Delayed) else target.delay


def headers_for(seconds: float, levels: int, *, to_queue: bool) -> dict[str, Any]:
    """The headers by which an event waits for at least so long."""
    steps = min(_steps(seconds), 2**levels - 1)
    headers: dict[str, Any] = {name: 1 for bit, name in enumerate(DELAY_BITS) if steps >> bit & 1}
    return headers | {"BCC": (SINK,)} if to_queue else headers


def _steps(seconds: float) -> int:
    return max(math.ceil(seconds * 1000 / _STEP_MS), 0)


def _waiting(milliseconds: int, then: str) -> dict[str, Any]:
    return QUORUM | AT_LEAST_ONCE | {"x-message-ttl": milliseconds, "x-dead-letter-exchange": then}
