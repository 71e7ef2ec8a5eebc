"""The driver that publishes: it feeds the broker's window, and says what became of each event."""

from __future__ import annotations

from collections import deque
from time import monotonic
from typing import TYPE_CHECKING

from actors.model import Failure, ToDead, ToQueue, ToReply
from actors.ports import Poisoned, Wait
from actors.supervision import Setback
from eventbus._topics import slashed
from eventbus.transports.mqtt._codec import MqttEncoder, Unsendable
from eventbus.transports.mqtt._driver import BaseDriver, Inboxes
from eventbus.transports.mqtt._packets import (
    FIRST_FAILURE,
    NO_SUBSCRIBERS,
    PUBACK,
    Numbered,
    SendWindow,
    read_puback,
)
from eventbus.transports.mqtt._paho import ConnectOptions, LastWill, reason_name
from eventbus.transports.mqtt._sessions import Entry, Sessions

if TYPE_CHECKING:
    from collections.abc import Sequence

    from actors.model import Outgoing
    from actors.ports import ChannelHandle, DriverListener
    from eventbus.transports.mqtt._client_id_lock import MqttState
    from eventbus.transports.mqtt._connection import Hangup

_MOST_BUFFERED = 1024 * 1024
_AHEAD = 40
"""How many packets stand ready. More would leave the broker idle while they are encoded."""
_REPORT_SIZE = 400
_REPORT_SECONDS = 0.01
_TOO_LARGE = 0x95
_BLAMES = (0x80, 0x81, 0x82, 0x83, 0x87, 0x90, _TOO_LARGE, 0x99, 0x9A, 0x9B)
"""The reasons for a DISCONNECT that a PUBLISH can be to blame for."""
_STALLS_FOR_BLAME = {False: 5, True: 25}
"""By `v5`: there a broker can give its reason, so a bare hang-up is far more likely a cut."""


class PublishingDriver(BaseDriver):
    """See `ConnectionDriver`."""

    _window: SendWindow
    _inboxes: Inboxes
    _encoder: MqttEncoder

    def __init__(self, state: MqttState, listener: DriverListener) -> None:
        super().__init__(state, listener)
        self._handle: ChannelHandle | None = None
        self._waiting: deque[Numbered] = deque()
        """Not encoded yet."""
        self._out_of_space = False
        self._buffered: list[int] = []
        """The numbers of QoS 0 events that the socket has yet to take."""
        self._confirmed: list[int] = []
        self._report_by = 0.0
        self._unrouted: list[Numbered] = []
        """Copies that reached no session. They go again once it has been made."""
        self._resent: set[int] = set()

    def connect(self) -> str:
        label = super().connect()
        connack = self._entry.client.connack
        self._window = SendWindow(connack.window)
        self._inboxes = Inboxes(self._state, self._endpoint, self._listener)
        self._encoder = MqttEncoder(label, connack, self._inboxes.find, v5=self._state.v5)
        return label

    def open(self, handle: ChannelHandle) -> None:
        self._state.declared.clear()
        self._handle = handle
        handle.opened()

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        if handle is self._handle:
            self._waiting.extend(enumerate(batch, first))

    def turn(self) -> Wait:
        try:
            return super().turn()
        except Setback:
            self._report()
            raise

    def close(self, handle: ChannelHandle) -> None:
        if handle is self._handle:
            self._report()
            self._handle = None
            self._inboxes.call_off()
            self._window.abandon()
            for pending in (self._waiting, self._buffered, self._unrouted, self._resent):
                pending.clear()
        handle.ended()

    def disconnect(self, *, graceful: bool) -> None:
        if self._connected:
            self._inboxes.call_off()
        super().disconnect(graceful=graceful)

    def _enter(self, sessions: Sessions) -> Entry:
        broker, will = self._state.broker, None
        if (last := broker._will) is not None:
            will = LastWill(
                slashed(last.topic), last.body, int(last.persist), last.retain, last.content_type
            )
        if broker.client_id is not None:
            return sessions.speak(ConnectOptions(broker.client_id, will=will))
        # With the same id each time, a new connection ends a dead one before its will is due.
        options = ConnectOptions(self._state.client_id(self._state.token), will=will)
        return Entry(sessions.connect(options), options.client_id)

    def _turn(self) -> Wait:
        client, window = self._entry.client, self._window
        self._report_by = self._report_by or monotonic() + _REPORT_SECONDS
        self._exchange()
        # Mosquitto allows 20 unanswered events. While that limits the pace, the next answers are
        # often here already, and to tell two other actors of each few costs more than sending them.
        while window.ready and not self._is_report_due() and self._exchange():
            pass
        wait = client.finish_turn()
        if self._buffered and not client.outbound:
            self._confirmed += self._buffered
            self._buffered.clear()
        if not self._confirmed or not (self._waiting or window.ready) or self._is_report_due():
            self._report()
        else:
            wait = Wait(0 if wait.timeout == 0 else _REPORT_SECONDS, True, wait.write)
        return Wait(0) if self._out_of_space and window.room > 0 and not client.outbound else wait

    def _exchange(self) -> bool:
        """Read answers, and fill the room that they make. Returns whether there were any."""
        client = self._entry.client
        client.read()
        last_write = client.stream.sent
        if answered := bool(client.inbound):
            self._read_answers()
        self._send_ready()  # First, so that the broker works while more is encoded.
        if self._unrouted and not self._window.unanswered:
            self._waiting.extendleft(reversed(self._unrouted))
            self._unrouted.clear()
        self._out_of_space = False
        if self._waiting and not self._unrouted:
            self._encode()
            self._send_ready()
        if answered and self._window.unanswered and client.stream.sent == last_write:
            client.stream.quick_ack()  # No packet of ours has carried TCP's ack.
        return answered

    def _send_ready(self) -> None:
        if self._window.ready and (packets := self._window.release()):
            stream = self._entry.client.stream
            stream.outbound += packets
            stream.flush()

    def _encode(self) -> None:
        """Usual events are encoded ahead. Any other waits for room, since it may expire."""
        window, waiting, outbound = self._window, self._waiting, self._entry.client.outbound
        while waiting and (most := window.room + _AHEAD) > 0:
            if (space := _MOST_BUFFERED - len(outbound) - window.ready_bytes) <= 0:
                self._out_of_space = True
                return
            packets, owners = self._encoder.encode_usual(waiting, window.ids, most, space)
            if packets:
                window.add(packets, owners)
            elif most > _AHEAD and self._send_one(waiting[0]):
                waiting.popleft()
            else:
                return

    def _send_one(self, event: Numbered) -> bool:
        """Queue an event for which there is room, or decline it. False if it has to wait."""
        window, outbound, (number, outgoing) = self._window, self._entry.client.outbound, event
        if window.ready:
            outbound += window.release()
        # Only an ack can say that nobody listens.
        packet_id = next(window.ids) if outgoing.message.persist or outgoing.mandatory else 0
        try:
            packet = self._encoder.encode(outgoing, packet_id)
        except Unsendable as error:
            self._decline(number, error.failure)
            return True
        if packet is None:
            return False
        outbound += packet
        if packet_id:
            window.unanswered[packet_id] = event
        else:
            self._buffered.append(number)
        return True

    def _read_answers(self) -> None:
        confirmed, pop = self._confirmed, self._window.unanswered.pop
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
        if self._resent:
            self._resent.difference_update(confirmed)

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
            if number not in self._resent:
                self._state.declared.pop((target.queue.name, isinstance(target, ToDead)), None)
                self._resent.add(number)
                self._unrouted.append((number, outgoing))
                return False
            failure = Failure(
                "refused", f"No session on {label} collects for {target.queue.name!r}."
            )
        elif outgoing.mandatory and not isinstance(target, ToReply):
            failure = Failure("unroutable", f"Nobody listens to {outgoing.message.topic!r}.")
        else:
            return True
        self._decline(number, failure)
        return False

    def _decline(self, number: int, failure: Failure) -> None:
        assert self._handle is not None
        self._resent.discard(number)
        self._handle.decline(number, failure)

    def _is_report_due(self) -> bool:
        return len(self._confirmed) >= _REPORT_SIZE or monotonic() >= self._report_by

    def _report(self) -> None:
        if self._confirmed and self._handle is not None:
            self._handle.confirm(self._confirmed)
        self._confirmed, self._report_by = [], 0.0

    def _judge(self, hangup: Hangup) -> Setback:
        """On 3.1.1 a broker refuses by hanging up, which only repetition tells from a cut."""
        oldest = next((sent.promise for _, sent in self._window.unanswered.values()), None)
        last, stalls = self._state.stalls
        stalls = stalls + 1 if oldest is not None and oldest is last else 1
        self._state.stalls = oldest, stalls
        stuck = stalls >= _STALLS_FOR_BLAME[self._state.v5]
        if oldest is not None and (hangup.code in _BLAMES or stuck):
            return Poisoned(
                f"{hangup} It does so over this event: check its size, and whether this user may "
                "publish on its topic."
            )
        # A broker that hangs up at the same event each time is not being fought over.
        guess = self._entry.guess and stalls == 1
        return self._state.takeovers.judge(self._entry.client_id, hangup, guess=guess)
