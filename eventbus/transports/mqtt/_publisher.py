"""The driver that publishes: it fills the broker's window, and confirms or declines each event."""

from collections import deque
from collections.abc import Sequence
from itertools import chain, filterfalse, repeat

from actors.messages import ChannelHandle
from actors.model import Outgoing, QueueSpec, ToDead, ToQueue, ToReply
from actors.ports import DriverListener, Poisoned, Refusal, Wait
from actors.promise import Failure
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus._topics import slashed
from eventbus.transports._throttle import Throttle
from eventbus.transports.mqtt import _sessions
from eventbus.transports.mqtt._codec import MqttEncoder, Numbered, Unsendable
from eventbus.transports.mqtt._connection import Hangup, MqttClient, MqttContext
from eventbus.transports.mqtt._driver import BaseDriver, Declaration, no_later_than
from eventbus.transports.mqtt._packets import (
    FIRST_FAILURE,
    NO_SUBSCRIBERS,
    NOT_AUTHORIZED,
    PUBACK,
    read_puback,
)
from eventbus.transports.mqtt._paho import ConnectOptions, reason_name, reason_text
from eventbus.transports.mqtt._state import MqttState

_IDS = range(1, 65_536)
_MOST_BUFFERED = 1024 * 1024
_AHEAD = 40
"""How many packets are encoded ahead. More would leave the broker idle while they are encoded."""
_REPORT_SIZE = 400
_REPORT_SECONDS = 0.01
_TOO_LARGE = 0x95
_PUBLISH_ERRORS = (0x80, 0x81, 0x82, 0x83, NOT_AUTHORIZED, 0x90, _TOO_LARGE, 0x99, 0x9A, 0x9B)
"""The reasons for a DISCONNECT that a PUBLISH can be to blame for."""
_HANGUPS_FOR_BLAME = {False: 5, True: 25}
"""After this many hang-ups at one event, that event is blamed. The key is `v5`: on version 5 a
broker can give its reason, so a hang-up without one is far more likely a cut link."""


class SendWindow:
    """Gives out packet ids, and releases packets in order as PUBACKs make room."""

    def __init__(self, size: int) -> None:
        self.unanswered: dict[int, Numbered] = {}
        """The events in flight by packet id, oldest first. Each is removed at its PUBACK."""
        self.ids = filterfalse(self.unanswered.__contains__, chain.from_iterable(repeat(_IDS)))
        self.ready: list[bytes] = []
        self.ready_bytes = 0
        self._events: list[tuple[int, Numbered]] = []
        self._size = min(size, len(_IDS) // 2)  # Leaves ids for the packets in `ready`.

    @property
    def room(self) -> int:
        """How many more packets could go at once. Below 0 when some have to wait."""
        return self._size - len(self.unanswered) - len(self.ready)

    def add(self, packets: list[bytes], events: list[tuple[int, Numbered]]) -> None:
        """Queue encoded packets. `events` has the packet id and the event of each."""
        self.ready += packets
        self.ready_bytes += sum(map(len, packets))
        self._events += events

    def release(self) -> bytes:
        """The packets that may go now. They count as unanswered from here on."""
        count = self._size - len(self.unanswered)
        going = b"".join(self.ready[:count])
        self.unanswered.update(self._events[:count])
        del self.ready[:count], self._events[:count]
        self.ready_bytes -= len(going)
        return going

    def recall(self) -> list[Numbered]:
        """Take back the events whose packets have not been released."""
        events = [event for _, event in self._events]
        self.ready, self.ready_bytes, self._events = [], 0, []
        return events

    def abandon(self) -> None:
        """Forget a channel that has ended. What it sent keeps its place until its PUBACK."""
        self.unanswered.update([(key, (0, event)) for key, (_, event) in self.unanswered.items()])
        self.recall()


class PublishingDriver(BaseDriver):
    """Serves the channel that publishes. It declares a queue before it sends to it."""

    _window: SendWindow
    _encoder: MqttEncoder
    _subscribes = False

    def __init__(self, state: MqttState, listener: DriverListener) -> None:
        super().__init__(state, listener)
        self._handle: ChannelHandle | None = None
        self._waiting: deque[Numbered] = deque()
        """The events that are not encoded yet."""
        self._out_of_space = False
        """Whether encoding stopped at `_MOST_BUFFERED`."""
        self._buffered: list[int] = []
        """The numbers of QoS 0 events that the socket has yet to take."""
        self._confirmed: list[int] = []
        self._report_by = 0.0
        self._unrouted: list[Numbered] = []
        """Events for a queue that reached no session. They go again once it has been declared."""
        self._resent: set[int] = set()
        self._refusal: tuple[QueueSpec, str, float] | None = None
        """The queue whose declaration was last refused, why, and when to try it again."""
        self._throttle = Throttle()

    def open(self, handle: ChannelHandle) -> None:
        self._state.clear_declared()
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

    def close(self, handle: ChannelHandle, last_tag: int | None = None) -> None:
        if handle is self._handle:
            self._report()
            self._handle, self._throttle = None, Throttle()
            self._abort_declaration()
            self._window.abandon()
            for pending in (self._waiting, self._buffered, self._unrouted, self._resent):
                pending.clear()
        handle.ended()

    def _connect(self, context: MqttContext) -> MqttClient:
        state, will = self._state, self._state.broker._next_will()
        if will is not None:
            will = will._replace(topic=slashed(will.topic))
        if (client_id := state.broker.client_id) is not None:
            client = _sessions.open_publisher(context, ConnectOptions(client_id, will=will))
        else:
            # With the same id each time, a new connection ends a dead one before its will is due.
            client = MqttClient(context, ConnectOptions(state.client_id(state.token), will=will))
        self._window = SendWindow(client.connack.window)
        self._encoder = MqttEncoder(
            client.label, client.connack, self._topic_of, state.private, v5=state.v5
        )
        return client

    def _turn(self) -> Wait:
        client, window = self._client, self._window
        self._report_by = self._report_by or monotonic() + _REPORT_SECONDS
        self._exchange()
        # Mosquitto allows 20 unanswered events. While that limits the pace, the next answers are
        # often here already, and reporting every few confirms costs more than sending events.
        while window.ready and not self._is_report_due() and self._exchange():
            pass
        resend_at = self._resend_throttled() if self._throttle.active else None
        self._obstacle = self._throttle.cause
        wait = client.finish_turn()
        if self._buffered and not client.unwritten:
            self._confirmed += self._buffered
            self._buffered.clear()
        if not self._confirmed or not (self._waiting or window.ready) or self._is_report_due():
            self._report()
        else:
            wait = Wait(0 if wait.timeout == 0 else _REPORT_SECONDS, True, wait.write)
        if resend_at is not None:
            return no_later_than(wait, resend_at)
        return Wait(0) if self._out_of_space and window.room > 0 and not client.unwritten else wait

    def _resend_throttled(self) -> float | None:
        """Resend a throttled event. Returns when to take a turn, or None if a PUBACK brings one."""
        throttle, unanswered = self._throttle, self._window.unanswered
        due = throttle.resend(lambda *event: self._send_one(event), lambda: unanswered)
        return due if throttle.active else 0.0

    def _exchange(self) -> bool:
        """Read answers, and fill the room that they make. Returns whether there were any."""
        client = self._client
        client.read()
        last_write = client.sent_at
        if answered := bool(client.inbound):
            self._read_answers()
        self._send_ready()  # First, so that the broker works while more is encoded.
        if self._unrouted and not self._window.unanswered:
            self._waiting.extendleft(reversed(self._unrouted))
            self._unrouted.clear()
        self._out_of_space = False
        if self._waiting and not (self._unrouted or self._throttle.active):
            self._encode()
            self._send_ready()
        if answered and self._window.unanswered and client.sent_at == last_write:
            client.quick_ack()  # No packet of ours has carried TCP's ack.
        return answered

    def _send_ready(self) -> None:
        if self._window.ready and (packets := self._window.release()):
            self._client.outbound += packets
            self._client.flush()

    def _encode(self) -> None:
        """Encode usual events ahead. Any other event waits for room, as it may expire."""
        window, waiting = self._window, self._waiting
        while waiting and (most := window.room + _AHEAD) > 0:
            if (space := _MOST_BUFFERED - self._client.unwritten - window.ready_bytes) <= 0:
                self._out_of_space = True
                return
            packets, events = self._encoder.encode_usual(waiting, window.ids, most, space)
            if packets:
                window.add(packets, events)
            elif most > _AHEAD and self._send_one(waiting[0]):
                waiting.popleft()
            else:
                return

    def _send_one(self, event: Numbered) -> bool:
        """Queue an event for which there is room, or decline it. False if it has to wait."""
        window, outbound, (number, outgoing) = self._window, self._client.outbound, event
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

    def _topic_of(self, spec: QueueSpec) -> str | None:
        """The topic that reaches a queue. None while its declaration runs. Raises `Unsendable`."""
        if (running := self._declaration) is not None:
            if (result := running.result()) is None:
                return None
            if isinstance(result, Refusal):
                self._refusal = running.spec, str(result), monotonic() + 1
            else:
                self._state.set_declared(running.spec, result)
            self._declaration = None
        if topic := self._state.declared_topic(spec):
            return topic
        if self._refusal and self._refusal[0] == spec and monotonic() < self._refusal[2]:
            raise Unsendable(self._refusal[1], unavailable=True)
        self._declaration = Declaration(self._client.context, self._listener, spec, private=True)
        return None

    def _read_answers(self) -> None:
        confirmed, pop = self._confirmed, self._window.unanswered.pop
        usual = 0 if self._throttle.since is None else None  # The code that needs no closer look.
        for first, body in self._client.take():
            if first != PUBACK:
                continue
            if len(body) == 2:
                packet_id, code, detail = body[0] << 8 | body[1], 0, ""
            else:
                packet_id, code, detail = read_puback(body)
            sent = pop(packet_id, None)
            if sent and sent[0] and (code == usual or self._is_safe(*sent, code, detail)):
                confirmed.append(sent[0])
        if self._resent:
            self._resent.difference_update(confirmed)

    def _is_safe(self, number: int, outgoing: Outgoing, code: int, detail: str) -> bool:
        """Whether an event with this PUBACK code is confirmed. If not, resend or decline it."""
        target, label = outgoing.target, self._client.label
        if code < FIRST_FAILURE:
            self._throttle.accepted(outgoing)
        if code >= FIRST_FAILURE:
            why = reason_text(reason_name(code), detail)
            throttled = self._client.connack.is_throttling(code)
            if throttled and self._throttle.hold(number, outgoing, why):
                self._waiting.extendleft(reversed(self._window.recall()))
                return False
            text = f"{label} refused the event on {outgoing.message.topic!r}: {why}."
            if isinstance(target, ToDead):
                advice = _sessions.dead_letter_advice(self._state)
                text = f"{label} refused a dead letter: {why}. {advice}"
            unavailable = code == NOT_AUTHORIZED or throttled
            failure = Failure("too_large" if code == _TOO_LARGE else "refused", text, unavailable)
        elif code != NO_SUBSCRIBERS:
            return True
        elif isinstance(target, ToQueue | ToDead):
            if number not in self._resent:
                spec = target.queue._replace(dead=isinstance(target, ToDead))
                self._state.set_declared(spec, None)
                self._resent.add(number)
                self._unrouted.append((number, outgoing))
                return False
            text = f"No session on {label} collects for {target.queue.name!r}."
            failure = Failure("refused", text, unavailable=True)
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

    def _classify(self, hangup: Hangup, *, infer: bool = True) -> Setback:
        """Also blame an event that the broker keeps hanging up over, which is how 3.1.1 refuses."""
        oldest = next((sent.promise for _, sent in self._window.unanswered.values()), None)
        hangups = self._state.count_hangup(oldest)
        stuck = hangups >= _HANGUPS_FOR_BLAME[self._state.v5]
        if oldest is not None and (hangup.code in _PUBLISH_ERRORS or stuck):
            return Poisoned(
                f"{hangup} It does so over this event: check its size, and whether this user may "
                "publish on its topic."
            )
        # Hang-ups that keep coming at the same event are not session takeovers.
        return super()._classify(hangup, infer=infer and hangups == 1)
