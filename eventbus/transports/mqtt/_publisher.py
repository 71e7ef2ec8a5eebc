"""The wire that publishes, within the limits that the broker has announced."""

from __future__ import annotations

from collections import deque
from functools import lru_cache
from time import monotonic
from typing import TYPE_CHECKING

from actors.ports import Poisoned, Refusal, Wait
from actors.supervision import Setback
from actors.values import EMPTY, Failure, Outgoing, ToDead, ToQueue, ToReply, ToTopic
from eventbus._errors import BusError, TooLarge
from eventbus._topics import UNFIT, slashed
from eventbus.transports.mqtt import _names, _properties
from eventbus.transports.mqtt._declarer import Declaration
from eventbus.transports.mqtt._engine import Hello, LastWill, reason_name
from eventbus.transports.mqtt._packets import (
    FIRST_FAILURE,
    LARGEST_FIELD,
    NO_SUBSCRIBERS,
    PUBACK,
    PUBLISH,
    QOS_1,
    counted,
    read_puback,
    two_bytes,
    varint,
)
from eventbus.transports.mqtt._sessions import Entry, Sessions
from eventbus.transports.mqtt._wire import BaseWire

if TYPE_CHECKING:
    from collections.abc import Sequence

    from actors.ports import Flow, Host
    from actors.values import Source
    from eventbus.transports.mqtt._client import Hangup
    from eventbus.transports.mqtt._memory import Memory

_MOST_BUFFERED = 1024 * 1024
_REPORT_SIZE = 400
_REPORT_SECONDS = 0.01
_TRUST_SECONDS = 30.0
"""How long a session is taken to exist. On 3.1.1 nothing tells that somebody has deleted it."""
_TOO_LARGE = 0x95
_BLAMES = (0x80, 0x81, 0x82, 0x83, 0x87, 0x90, _TOO_LARGE, 0x99, 0x9A, 0x9B)
"""The reasons for a DISCONNECT that a PUBLISH can be to blame for."""
_STALLS_FOR_BLAME = {False: 5, True: 25}
"""By `v5`: there a broker can give its reason, so a bare hang-up is far more likely a cut."""
_EXPIRED = Failure("expired", "Its ttl ran out before it could be sent.")


class _Unsendable(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class PublishingWire(BaseWire):
    """See `Wire`."""

    def __init__(self, memory: Memory, host: Host) -> None:
        super().__init__(memory, host)
        self._flow: Flow | None = None
        self._waiting: deque[tuple[int, Outgoing]] = deque()
        self._unanswered: dict[int, tuple[int, Outgoing]] = {}
        """By packet id. Number 0 is one whose flow has ended."""
        self._packet_id = 0
        self._buffered: list[int] = []
        """The numbers of QoS 0 events that the socket has yet to take."""
        self._confirmed: list[int] = []
        self._report_by = 0.0
        self._declaration: Declaration | None = None
        self._strays: list[tuple[int, Outgoing]] = []
        """Copies that reached no session. They go again once it has been made."""
        self._strayed: set[int] = set()
        self._refusal: tuple[str, Failure, float] | None = None

    def open(self, flow: Flow) -> None:
        self._memory.inboxes.clear()
        self._flow = flow
        flow.opened()

    def publish(self, flow: Flow, first: int, batch: Sequence[Outgoing]) -> None:
        if flow is self._flow:
            self._waiting.extend(enumerate(batch, first))

    def turn(self) -> Wait:
        try:
            return super().turn()
        except Setback:
            self._report()
            raise

    def close(self, flow: Flow) -> None:
        if flow is self._flow:
            self._report()
            self._flow = None
            self._call_off_declaration()
            for pending in (self._waiting, self._buffered, self._strays, self._strayed):
                pending.clear()
            self._unanswered = {key: (0, sent[1]) for key, sent in self._unanswered.items()}
        flow.ended()

    def disconnect(self, *, graceful: bool) -> None:
        self._call_off_declaration()
        super().disconnect(graceful=graceful)

    def _enter(self, sessions: Sessions) -> Entry:
        broker, will = self._memory.broker, None
        if (last := broker._will) is not None:
            will = LastWill(
                slashed(last.topic), last.body, int(last.persist), last.retain, last.content_type
            )
        if broker.client_id is not None:
            return sessions.speak(Hello(broker.client_id, will=will))
        # With the same id each time, a new connection ends a dead one before its will is due.
        hello = Hello(self._memory.client_id(self._memory.token), will=will)
        return Entry(sessions.connect(hello), hello.client_id)

    def _turn(self) -> Wait:
        client, flow = self._entry.client, self._flow
        client.read()
        if client.inbound:
            self._read_answers()
        if self._strays and not self._unanswered:
            self._waiting.extendleft(reversed(self._strays))
            self._strays.clear()
        more = flow is not None and bool(self._waiting) and not self._strays and self._send(flow)
        wait = client.finish_turn()
        if self._buffered and not client.outbound:
            self._confirmed += self._buffered
            self._buffered.clear()
        if self._confirmed:
            # Mosquitto allows 20 unanswered events. While it is what limits the pace, to tell two
            # other actors of each few costs more than sending them.
            now = monotonic()
            self._report_by = self._report_by or now + _REPORT_SECONDS
            if self._waiting and len(self._confirmed) < _REPORT_SIZE and now < self._report_by:
                wait = Wait(0 if wait.timeout == 0 else _REPORT_SECONDS, True, wait.write)
            else:
                self._report()
        return Wait(0) if more and not client.outbound else wait

    def _report(self) -> None:
        if self._confirmed and self._flow is not None:
            self._flow.confirm(self._confirmed)
        self._confirmed, self._report_by = [], 0.0

    def _read_answers(self) -> None:
        confirmed, pop = self._confirmed, self._unanswered.pop
        for first, body in self._entry.client.take():
            if first != PUBACK:
                continue
            if len(body) == 2:
                packet_id, code, words = body[0] << 8 | body[1], 0, ""
            else:
                packet_id, code, words = read_puback(body)
            sent = pop(packet_id, None)
            if sent and sent[0] and (not code or self._is_safe(*sent, code, words)):
                confirmed.append(sent[0])
        if self._strayed:
            self._strayed.difference_update(confirmed)

    def _is_safe(self, number: int, outgoing: Outgoing, code: int, words: str) -> bool:
        """Deal with a reason code that is not plain success."""
        target, label = outgoing.target, self._endpoint.label
        if code >= FIRST_FAILURE:
            why = f"{reason_name(code)} ({words[:300]})" if words else reason_name(code)
            text = f"{label} refused the event on {outgoing.message.topic!r}: {why}."
            failure = Failure("too_large" if code == _TOO_LARGE else "refused", text)
        elif code != NO_SUBSCRIBERS:
            return True
        elif isinstance(target, ToQueue | ToDead):
            if number not in self._strayed:
                self._memory.inboxes.pop((target.source.name, isinstance(target, ToDead)), None)
                self._strayed.add(number)
                self._strays.append((number, outgoing))
                return False
            failure = Failure(
                "refused", f"No session on {label} collects for {target.source.name!r}."
            )
        elif outgoing.mandatory and not isinstance(target, ToReply):
            failure = Failure("unroutable", f"Nobody listens to {outgoing.message.topic!r}.")
        else:
            return True
        self._strayed.discard(number)
        assert self._flow is not None
        self._flow.decline(number, failure)
        return False

    def _send(self, flow: Flow) -> bool:
        """Queue what the broker's window allows. Returns whether only the buffer was in the way."""
        client, waiting, unanswered = self._entry.client, self._waiting, self._unanswered
        terms, outbound, v5 = client.terms, client.outbound, client.v5
        window, largest, write = terms.window, terms.largest_packet, _properties.write
        while waiting and len(unanswered) < window:
            if len(outbound) > _MOST_BUFFERED:
                return True
            sent = waiting.popleft()
            target, message, _, mandatory, _ = sent[1]
            try:
                if message.expires is not None and message.expires <= monotonic():
                    raise _Unsendable(_EXPIRED)
                if type(target) is ToTopic:
                    topic, first, body = _on_wire(message.topic), PUBLISH, message.body
                    block = write(message, message.topic) if v5 else b""
                    if message.retain:
                        first = self._retaining()
                elif (parts := self._addressed(sent[1])) is not None:
                    first, (topic, block, body) = PUBLISH, parts
                else:
                    waiting.appendleft(sent)
                    break
                # Only an ack can say that nobody listens.
                acked = message.persist or mandatory
                size = len(topic) + len(block) + len(body) + (2 if acked else 0)
                length = varint(size)
                if 1 + len(length) + size > largest or (acked and not terms.qos):
                    raise _Unsendable(self._beyond_terms(1 + len(length) + size))
            except _Unsendable as error:
                flow.decline(sent[0], error.failure)
                continue
            except BusError as error:
                kind = "too_large" if isinstance(error, TooLarge) else "refused"
                flow.decline(sent[0], Failure(kind, str(error)))  # type: ignore[arg-type]
                continue
            if acked:
                packet_id = self._packet_id % 65_535 + 1
                while packet_id in unanswered:
                    packet_id = packet_id % 65_535 + 1
                self._packet_id, unanswered[packet_id] = packet_id, sent
                outbound.append(first | QOS_1)
                outbound += b"".join((length, topic, two_bytes(packet_id), block, body))
            else:
                self._buffered.append(sent[0])
                outbound.append(first)
                outbound += b"".join((length, topic, block, body))
        return False

    def _retaining(self) -> int:
        if not self._entry.client.terms.retains:
            text = f"{self._endpoint.label} keeps no retained events. Publish without retain."
            raise _Unsendable(Failure("refused", text))
        return PUBLISH | 1

    def _beyond_terms(self, size: int) -> Failure:
        label, largest = self._endpoint.label, self._entry.client.terms.largest_packet
        if size > largest:
            text = f"The event takes {size} bytes, and {label} accepts packets of up to {largest}."
            return Failure("too_large", text)
        return Failure("refused", f"{label} offers only QoS 0. Publish with persist=False.")

    def _addressed(self, outgoing: Outgoing) -> tuple[bytes, bytes, bytes] | None:
        """The topic, properties and payload for other targets; None until the session exists."""
        target, message, v5 = outgoing.target, outgoing.message, self._memory.v5
        if isinstance(target, ToReply):
            block = _properties.write(message, message.topic) if v5 else b""
            return _reply_topic(target.address), block, message.body
        if not isinstance(target, ToQueue | ToDead):
            raise _Unsendable(Failure("refused", "MQTT has no exchanges. Publish to a topic."))
        source = target.source._replace(dead=isinstance(target, ToDead))
        if (topic := self._inbox(source)) is None:
            return None
        if source.kind == "queue" and not source.dead:
            bare = message.topic == source.name and message.headers is EMPTY and not message.attempt
            if v5 or bare:
                block = _properties.write(message, source.name) if v5 else b""
                return counted(topic.encode()), block, message.body
        return counted((topic + _names.WRAPPED).encode()), b"\0" * v5, _properties.wrap(message)

    def _inbox(self, source: Source) -> str | None:
        key, now = (source.name, source.dead), monotonic()
        if self._declaration is None:
            inbox, until = self._memory.inboxes.get(key, ("", 0.0))
            if now < until:
                return inbox
            if self._refusal and self._refusal[0] == source.name and now < self._refusal[2]:
                raise _Unsendable(self._refusal[1])
            self._declaration = Declaration(
                self._memory, self._endpoint, self._host, source, private=True
            )
        try:
            made = self._declaration.inbox()
        except Refusal as refusal:
            self._declaration = None
            self._refusal = source.name, Failure("refused", str(refusal)), now + 1
            raise _Unsendable(self._refusal[1]) from None
        if made is not None:
            self._declaration = None
            self._memory.inboxes[key] = made, now + _TRUST_SECONDS
        return made

    def _call_off_declaration(self) -> None:
        if self._declaration is not None:
            self._declaration.abort()
            self._declaration = None

    def _judge(self, hangup: Hangup) -> Setback:
        """On 3.1.1 a broker refuses by hanging up, which only repetition tells from a cut."""
        oldest = next((sent.ticket for _, sent in self._unanswered.values()), None)
        last, stalls = self._memory.stalls
        stalls = stalls + 1 if oldest is not None and oldest is last else 1
        self._memory.stalls = oldest, stalls
        stuck = stalls >= _STALLS_FOR_BLAME[self._memory.v5]
        if oldest is not None and (hangup.code in _BLAMES or stuck):
            return Poisoned(
                f"{hangup} It does so over this event: check its size, and whether this user may "
                "publish on its topic."
            )
        # A broker that hangs up at the same event each time is not being fought over.
        guess = self._entry.guess and stalls == 1
        return self._memory.judge(self._entry.client_id, hangup, guess=guess)


@lru_cache(maxsize=4096)
def _on_wire(topic: str) -> bytes:
    if not topic:
        raise _Unsendable(Failure("refused", "MQTT has no empty topic."))
    return counted(slashed(topic).encode())


def _reply_topic(address: str) -> bytes:
    """A request's sender chose this, and a broker hangs up over a topic that is not valid."""
    private = address.startswith((_names.PRIVATE, _names.QUEUES, "$share/"))
    allowed = not private or address.startswith(_names.REPLIES)
    fit = "+" not in address and "#" not in address and not UNFIT.search(address)
    if allowed and fit and 0 < len(address.encode()) <= LARGEST_FIELD:
        return counted(address.encode())
    raise _Unsendable(
        Failure("refused", f"The reply_to {address[:100]!r} is no topic for a reply.")
    )
