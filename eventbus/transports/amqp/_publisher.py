"""The publishing channel: declares what each target needs, and pipelines confirms."""

import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from actors.messages import ChannelHandle
from actors.model import TOPIC, Message, Outgoing, Target, ToExchange, ToQueue, ToRetry, undelayed
from actors.ports import Outage, Poisoned, Refusal, TopologyLost
from actors.promise import Failure, Promise
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus.transports.amqp import _frames, _ladder, _properties
from eventbus.transports.amqp._codec import AmqpEncoder, NumberedPublish
from eventbus.transports.amqp._connection import TOO_FEW_CHANNELS, AmqpChannel, Listener
from eventbus.transports.amqp._frames import AmqpCall, CloseReason
from eventbus.transports.amqp._session import AmqpSession, JobResult
from eventbus.transports.amqp._topology import QueueTarget

_MOST_RETURNS = 3
_MOST_REMEMBERED = 4096
_LADDER_TRUSTED = 1.0
"""Seconds until a ladder is declared again. One that lost a queue or its last binding still
confirms, so nothing else would show the loss."""
_TOO_LARGE = re.compile(r"message size (\d+)")
_BARRIER: NumberedPublish = (0, Outgoing(TOPIC, Message("", b""), Promise()))
"""A marker in the backlog: nothing behind it is sent until all before it is answered."""


class AmqpPublisher(Listener):
    """Does the publishing side of `ConnectionDriver`.

    Everything goes out on one channel, in order. The front of the backlog holds up the rest while
    its queue or exchange is declared. `park` prepares each retry that goes to a retry queue.
    """

    def __init__(
        self,
        session: AmqpSession,
        handle: ChannelHandle,
        park: Callable[[Outgoing, ToRetry, float], Outgoing] | None = None,
    ) -> None:
        self._session, self._handle, self._park = session, handle, park
        self._connection, self._topology = session.connection, session.topology
        self._channel: AmqpChannel | None = None
        self._encoder = AmqpEncoder(0, 0)
        self._backlog: deque[NumberedPublish] = deque()
        self._sent: dict[int, NumberedPublish] = {}
        """Unconfirmed publishes by the broker's tag, which starts anew with each channel."""
        self._count = self._answered = 0
        self._mandatory: dict[int, tuple[bytes, bytes]] = {}
        self._resend: list[NumberedPublish] = []
        """Returned publishes, to be sent first once all that is under way is answered."""
        self._returns: dict[int, int] = {}
        """How often the broker has returned each publish, by its number."""
        self._declared: set[tuple[object, ...]] = {session.topology.exchange}
        self._ladders_until = math.inf
        self._suspects: set[tuple[str, str]] = set()
        """Routes over which the broker has closed a channel."""
        self._confirmed: list[int] = []
        self._busy = True
        self._draining = False
        self._ended = False

    @property
    def in_flight(self) -> bool:
        """Whether the broker has publishes that it has not answered."""
        return bool(self._sent)

    def open(self) -> None:
        calls = self._topology.ensure_exchanges([self._topology.exchange])
        self._session.ask(calls, self._on_exchange)

    def open_channel(self, *, again: bool = False) -> None:
        """Open without declaring the bus's exchange. Only the first open is reported."""
        self._channel = self._connection.open(self)
        if self._channel is None:
            self._end(Refusal(TOO_FEW_CHANNELS))
            return
        self._channel.call([_frames.CONFIRM], None if again else lambda _: self._handle.opened())
        login = self._connection.login
        self._encoder = AmqpEncoder(self._channel.number, login.frame_size, login.user)
        self._count = self._answered = 0
        self._busy = False
        self._send_backlog()

    def publish(self, first: int, batch: Sequence[Outgoing]) -> None:
        if self._ladders_until != math.inf and self._ladders_until <= monotonic():
            self._declared = {one for one in self._declared if not _has_ladder(one)}
            self._ladders_until = math.inf
        self._backlog.extend(enumerate(batch, first))
        self._send_backlog()

    def close(self) -> None:
        self._busy = True
        if self._channel:
            self._channel.close()
        else:
            self._end(None)

    def _on_exchange(self, result: JobResult) -> None:
        if isinstance(result, CloseReason):
            name = self._topology.exchange.name
            self._end(Refusal(f"The broker refused the exchange {name!r}: {result.text}"))
        elif not self._ended:
            self.open_channel()

    def _end(self, cause: Setback | None) -> None:
        if not self._ended:
            self._ended = self._busy = True
            self._session.forget(self._handle)
            self._handle.ended(cause)

    # Sending

    def _send_backlog(self) -> None:
        backlog = self._backlog
        if self._busy or (self._sent and (self._draining or self._resend)):
            return
        self._draining = False
        if self._resend:
            backlog.extendleft(reversed(self._resend))
            self._resend.clear()
        elif self._returns and not (self._sent or backlog):
            self._returns.clear()
        while backlog:
            taken: list[NumberedPublish] = []
            if frames := self._encoder.many(backlog, taken):
                self._connection.out.append(frames)
                self._sent.update(zip(itertools.count(self._count + 1), taken))
                self._count += len(taken)
            if backlog and not self._send_first():
                return

    def _send_first(self) -> bool:
        """Send the front of the backlog. Returns False if it has to wait."""
        number, outgoing = entry = self._backlog[0]
        exchange, key = route = self._route(outgoing)
        declaration = self._declaration_key(outgoing)
        if declaration and declaration not in self._declared:
            if calls := self._calls_for(outgoing):
                self._busy = True
                self._session.ask(calls, partial(self._on_declared, declaration))
                return False
            self._remember(declaration)
        suspect = route in self._suspects
        if self._sent and (suspect or entry is _BARRIER):
            # If the channel is lost next, nothing is then left to be sent twice.
            self._draining = True
            return False
        if self._backlog.popleft() is _BARRIER:
            return True
        target = outgoing.target
        mandatory = outgoing.mandatory or isinstance(undelayed(target), QueueTarget)
        if self._park and isinstance(target, ToRetry) and target.step is not None:
            outgoing = self._park(outgoing, target, target.step)
        try:
            frames = self._encoder.one(outgoing, *route, mandatory=mandatory, cache=not suspect)
        except ValueError as error:
            failure = Failure("refused", f"AMQP cannot carry the event: {error}.")
            self._handle.decline(number, failure)
            return True
        self._connection.out.extend(frames)
        self._count += 1
        self._sent[self._count] = entry
        if mandatory:
            self._mandatory[self._count] = exchange.encode(), key.encode()
        if suspect:
            self._suspects.remove(route)
            self._backlog.appendleft(_BARRIER)
        return True

    def _ladder_of(self, outgoing: Outgoing) -> _ladder.Ladder | None:
        if not (levels := _ladder.levels_for(outgoing)):
            return None
        target = _ladder.final_target(outgoing.target)
        return _ladder.Ladder(self._topology.route(target, "")[0], levels)

    def _route(self, outgoing: Outgoing) -> tuple[str, str]:
        """The exchange and the routing key of a publish."""
        target, ladder = _ladder.final_target(outgoing.target), self._ladder_of(outgoing)
        exchange, key = self._topology.route(target, outgoing.message.topic)
        return exchange if ladder is None else ladder.top, key

    def _declaration_key(self, outgoing: Outgoing) -> tuple[object, ...]:
        """Identify what must be declared for a publish. The key is empty if nothing must."""
        own = _target_key(undelayed(outgoing.target), self._route(outgoing)[1])
        return own if (ladder := self._ladder_of(outgoing)) is None else (ladder, *own)

    def _calls_for(self, outgoing: Outgoing) -> list[AmqpCall]:
        topology, target = self._topology, _ladder.final_target(outgoing.target)
        ladder, calls = self._ladder_of(outgoing), []
        if isinstance(target, ToExchange):
            calls = topology.ensure_exchanges([target])
        elif isinstance(target, QueueTarget):
            layout = topology.of_target(target)
            # If it is missing, the broker returns the message; but not from the end of a ladder.
            calls = topology.ensure(layout) if ladder or topology.declares(layout) else []
        if ladder is None:
            return calls
        topology.note_use(target.queue if isinstance(target, ToQueue) else None, ladder=True)
        return calls + ladder.ensure(topology.mode)

    def _remember(self, declaration: tuple[object, ...]) -> None:
        if len(self._declared) >= _MOST_REMEMBERED:
            self._declared = {self._topology.exchange}
        self._declared.add(declaration)
        if _has_ladder(declaration) and self._topology.mode != "assume":
            self._ladders_until = min(self._ladders_until, monotonic() + _LADDER_TRUSTED)

    def _on_declared(self, declaration: tuple[object, ...], result: JobResult) -> None:
        if self._channel is None or self._channel.closing:
            return
        self._busy = False
        if isinstance(result, CloseReason):
            text = f"The broker refused the event's address: {_with_fix(result)}"
            failure = Failure("refused", text, unavailable=True)
            for number, outgoing in list(self._backlog):
                if self._declaration_key(outgoing) != declaration:
                    break
                self._backlog.popleft()
                self._handle.decline(number, failure)
        else:
            self._remember(declaration)
        self._send_backlog()

    # The broker's answers

    def on_confirm(self, method: bytes) -> None:
        """Read a confirm: a basic.ack or basic.nack, for one publish or for all up to it."""
        tag = int.from_bytes(method[4:12])
        take = self._sent.pop
        if method[12] & 1:
            last = min(tag or self._count, self._count)
            tags: Sequence[int] = range(self._answered + 1, last + 1)
            self._answered += len(tags)
        else:
            tags = (tag,)
            self._answered += tag == self._answered + 1
        numbers = [entry[0] for one in tags if (entry := take(one, None))]
        if self._mandatory:
            for one in tags:
                self._mandatory.pop(one, None)
        if not self._sent:
            self._answered = self._count
        if method[:4] == _frames.ACK:
            self._confirmed += numbers
            return
        text = "The broker did not take the event: a queue that it goes to is full or down."
        for number in numbers:
            self._handle.decline(number, Failure("refused", text, unavailable=True))

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        # A return has no tag, but it comes before its ack, and in the order of publishing.
        route = tuple(_frames.short_strings(method, 6, 3)[1:])
        id_ = _properties.decode_properties(properties).message_id
        for tag, candidate in self._mandatory.items():
            message = self._sent[tag][1].message
            if candidate == route and message.id == id_ and message.body == body:
                del self._mandatory[tag]
                self._on_returned(self._sent.pop(tag))
                return

    def _on_returned(self, entry: NumberedPublish) -> None:
        number, outgoing = entry
        target, (exchange, key) = undelayed(outgoing.target), self._route(outgoing)
        text = f"Nobody listens to {key!r} on the exchange {exchange!r}."
        if isinstance(target, QueueTarget):
            text = f"The queue {key!r} does not exist. Have its owner declare it."
            returns = self._returns[number] = self._returns.get(number, 0) + 1
            layout = self._topology.of_target(target)
            if self._topology.declares(layout) and returns <= _MOST_RETURNS:
                self._declared.discard(self._declaration_key(outgoing))
                self._resend.append(entry)
                return
            del self._returns[number]
        self._handle.decline(number, Failure("unroutable", text, unavailable=True))

    def flush(self) -> None:
        if self._confirmed:
            self._handle.confirm(self._confirmed)
            self._confirmed = []
        if self._draining or self._resend:
            self._send_backlog()

    def on_closed(self, reason: CloseReason | None) -> None:
        self._channel = None
        if reason is None:
            self._end(None)
            return
        sent = list(self._sent.values())
        if sent and reason.is_not_found() and self._topology.mode != "assume":
            raise TopologyLost(f"An exchange was deleted: {reason.text}")
        if (index := self._culprit([outgoing for _, outgoing in sent], reason)) is None:
            text = f"The broker closed the channel: {reason.text}"
            self._end(Poisoned(text) if sent else Outage(text))
        else:
            self._recover(sent, index, reason)

    def _culprit(self, sent: list[Outgoing], reason: CloseReason) -> int | None:
        """Find the publish over which the channel was closed.

        The reply code does not say which of several it was. Unless the broker's text names one,
        this returns None, and they are all sent again singly.
        """
        routes = set(map(self._route, sent))
        if len(routes) == 1 and (reason.is_forbidden() or reason.is_not_found()):
            return 0
        return next((i for i, one in enumerate(sent) if self._is_named(one, reason)), None)

    def _is_named(self, outgoing: Outgoing, reason: CloseReason) -> bool:
        if size := _TOO_LARGE.search(reason.text):
            return len(outgoing.message.body) == int(size[1])
        exchange, key = self._route(outgoing)
        exchange = f"exchange '{exchange or 'amq.default'}' in vhost"
        causes = (
            f"access to topic '{key}' in {exchange}",
            f"access to {exchange}",
            f"no {exchange}",
        )
        return any(cause in reason.text for cause in causes)

    def _recover(self, sent: list[NumberedPublish], index: int, reason: CloseReason) -> None:
        """Fail the publish at `index`, and go on with a new channel.

        The broker routed what came before it, and ignored what came after.
        """
        number, culprit = sent[index]
        text, unavailable = f"The broker refused it: {_with_fix(reason)}", reason.code in (403, 404)
        self._handle.decline(number, Failure("refused", text, unavailable))
        self._handle.confirm([n for n, one in sent[:index] if not one.message.persist])
        unsafe = [entry for entry in sent[:index] if entry[1].message.persist]
        self._backlog.extendleft(reversed([*self._resend, *unsafe, _BARRIER, *sent[index + 1 :]]))
        if len(self._suspects) >= _MOST_REMEMBERED:
            self._suspects.clear()
        self._suspects.add(self._route(culprit))
        self._sent.clear()
        self._mandatory.clear()
        self._resend.clear()
        self.open_channel(again=True)


def _with_fix(reason: CloseReason) -> str:
    return f"{reason.text}. {_ladder.MISSING}" if _ladder.PREFIX in reason.text else reason.text


def _has_ladder(declaration: tuple[object, ...]) -> bool:
    return isinstance(declaration[0], _ladder.Ladder)


def _target_key(target: Target, key: str) -> tuple[object, ...]:
    """Identify what must be declared for a target, apart from any ladder."""
    if isinstance(target, ToExchange):
        return target
    if isinstance(target, ToQueue):
        spec = target.queue
        return key, spec.limit, spec.max_bytes, spec.arguments, spec.owned
    return (key,) if isinstance(target, QueueTarget) else ()
