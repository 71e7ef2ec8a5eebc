"""The driver that consumes. Each subscription has one, since a connection acks in order."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from actors.messages import Acks, ChannelHandle
from actors.model import Delivery, QueueSpec
from actors.ports import DriverListener, Outage, Wait
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus.transports.mqtt import _sessions
from eventbus.transports.mqtt._codec import MqttDecoder
from eventbus.transports.mqtt._connection import MqttClient, MqttContext
from eventbus.transports.mqtt._driver import BaseDriver
from eventbus.transports.mqtt._packets import DUP, PUBACK, RETAIN, Packet, puback, read_publish
from eventbus.transports.mqtt._state import MqttState
from eventbus.transports.mqtt._window_gauge import WindowGauge

MOST_HELD = 32 * 1024 * 1024
"""How many bytes may wait beyond the window. Then QoS 0 is dropped, or reading stops."""
_OVERHEAD = 160  # The bytes that a held packet costs beside its body.
_CLOSE_SECONDS = 1.0
_CROSSING_SECONDS = 5.0
"""How long after a PUBACK a copy that the broker had already resent may still arrive."""
_USUAL_WINDOWS = frozenset({10, 20, 32, 100, 1000})
"""On 3.1.1 a broker does not say how many unacked events it sends. These limits are common."""
_RABBITMQ_WINDOWS = frozenset({10})
"""RabbitMQ, which shares no subscriptions, has a limit of its own on version 5 too."""


class ResendFilter:
    """Drops the copies that some 3.1.1 brokers send of an event whose PUBACK is slow to come.

    A copy has the DUP flag and the packet id of its original, whose PUBACK answers both.
    """

    def __init__(self, unacked: Iterable[int]) -> None:
        self.found = False
        """Whether the broker has sent a copy on this connection."""
        self._in_use_until = dict.fromkeys(unacked, math.inf)

    def originals(self, packets: list[Packet]) -> list[Packet]:
        """Return the packets that are not copies. Raises `MalformedPacket`."""
        kept, now = [], monotonic()
        for packet in packets:
            packet_id = _packet_id(packet)
            if packet_id and packet[0] & DUP and now < self._in_use_until.get(packet_id, 0.0):
                self.found = True
            else:
                self._in_use_until[packet_id] = math.inf
                kept.append(packet)
        return kept

    def acked(self, packet_ids: list[int]) -> None:
        """Free these ids. Where the broker resends, a copy may still cross the PUBACK."""
        until = monotonic() + _CROSSING_SECONDS if self.found else 0.0
        self._in_use_until.update(dict.fromkeys(packet_ids, until))


def _packet_id(packet: Packet) -> int:
    return 0 if packet[0] == PUBACK else read_publish(*packet)[1]


class ReceiveWindow:
    """Holds the deliveries beyond a channel's window, and acks in the order of arrival."""

    def __init__(self, decoder: MqttDecoder, *, retained: bool, replayed: bool) -> None:
        """`retained` says whether retained events are wanted, and `replayed` that the ones which
        this connect brings were delivered before.
        """
        self.size = 0
        self.held: deque[Packet] = deque()
        self._held_bytes = 0
        self._may_shed = False
        self._decoder = decoder
        self._decode = decoder.decode
        repeats = (RETAIN,) if replayed else ()
        self._unwanted_flags = repeats if retained else (RETAIN, RETAIN | DUP)
        self._tag = 0
        self._through = 0
        self._settled_early: set[int] = set()
        self._unacked: deque[tuple[int, int]] = deque()
        """Tags and their packet ids. A packet that was not wanted has the tag of the one before."""
        self._resends: ResendFilter | None = None
        """The filter costs time for every packet, so it exists only while the broker resends."""

    @property
    def is_full(self) -> bool:
        """Whether so much is held that no more should be read."""
        return self._held_bytes > MOST_HELD

    @property
    def unacked(self) -> int:
        """How many of the delivered events the broker counts against its own limit."""
        return len(self._unacked)

    def hold(self, packets: list[Packet]) -> None:
        """Keep what was read for `release`. Raises `MalformedPacket`."""
        flags = {first for first, _ in packets}
        resends = self._resends
        repeats = not self._decoder.v5 and any(first & DUP for first in flags)
        if repeats or (resends and resends.found):
            self._resends = resends = resends or ResendFilter(
                [*(packet_id for _, packet_id in self._unacked), *map(_packet_id, self.held)]
            )
            packets = resends.originals(packets)
        else:
            self._resends = None
        self.held.extend(packets)
        self._may_shed = self._may_shed or not all(first & 6 for first in flags)
        self._held_bytes += sum([len(body) for _, body in packets]) + _OVERHEAD * len(packets)

    def shed(self) -> int:
        """Make room by dropping the oldest QoS 0 events, which no window holds back."""
        held, kept, dropped = self.held, [], 0
        while self._may_shed and held and self._held_bytes > MOST_HELD * 0.9:
            packet = held.popleft()
            if packet[0] & 6:
                kept.append(packet)
            else:
                self._held_bytes -= len(packet[1]) + _OVERHEAD
                dropped += 1
        self._may_shed &= bool(held)
        held.extendleft(reversed(kept))
        return dropped

    def release(self, handle: ChannelHandle) -> list[Delivery]:
        """The deliveries that fit in the window. Raises `MalformedPacket`."""
        held, unacked, unwanted = self.held, self._unacked, self._unwanted_flags
        decode = self._decode
        tag, last = self._tag, self._through + len(self._settled_early) + self.size
        deliveries, freed = [], 0
        while held and tag < last:
            first, body = held.popleft()
            freed += len(body) + _OVERHEAD
            if first == PUBACK:
                continue
            topic, packet_id, at = read_publish(first, body)
            if first & (RETAIN | DUP) not in unwanted:
                message, cause = decode(first, body, topic, at)
                if message is not None:
                    tag += 1
                    again, retained = first & DUP > 0, first & RETAIN > 0
                    deliveries.append(Delivery(handle, tag, message, again, None, retained, cause))
            if packet_id:
                unacked.append((tag, packet_id))
        self._tag = tag
        self._held_bytes -= freed
        return deliveries

    def settle(self, acks: Acks) -> None:
        """Note settled tags. Each frees its place now, but its PUBACK waits for earlier tags."""
        early = self._settled_early
        early.update(acks.singles, acks.rejects)
        self._through = max(self._through, acks.through)
        if early:
            while self._through + 1 in early:
                self._through += 1
            if acks.through or min(early) <= self._through:
                self._settled_early = {tag for tag in early if tag > self._through}

    def due_acks(self) -> bytes:
        """The PUBACKs that may go out now."""
        unacked, through, packet_ids = self._unacked, self._through, []
        while unacked and unacked[0][0] <= through:
            packet_ids.append(unacked.popleft()[1])
        if self._resends is not None:
            self._resends.acked(packet_ids)
        return b"".join(map(puback, packet_ids))


class ConsumingDriver(BaseDriver):
    """Serves one consuming channel, and no later one. It subscribes while it connects."""

    _window: ReceiveWindow

    def __init__(
        self, state: MqttState, listener: DriverListener, spec: QueueSpec, connection_name: str
    ) -> None:
        super().__init__(state, listener)
        self._spec = spec
        self._connection_name = connection_name
        self._handle: ChannelHandle | None = None
        self._closing: tuple[ChannelHandle, float] | None = None
        self._gauge: WindowGauge | None = None
        self._used = False
        """Whether a channel has been opened, even if it has ended since."""
        self._probes: deque[tuple[int, Callable[[float | None], None]]] = deque()
        """Each probe's callback, with the number of the ping that it waits for."""

    def open(self, handle: ChannelHandle) -> None:
        if self._used or handle.queue != self._spec:
            raise Outage("MQTT gives back unacked events only to a new connection.")
        if not self._client.connack.shares:
            windows = _RABBITMQ_WINDOWS if self._state.v5 else _USUAL_WINDOWS
            handle = handle._replace(capabilities=handle.capabilities._replace(usual_spans=windows))
            # Under another prefix, the test's events could fill sessions that have wildcards.
            if handle.capabilities.keyed and self._state.private.root.startswith("$"):
                self._gauge = WindowGauge(self._client.context, handle)
        self._handle, self._used, self._window.size = handle, True, handle.window
        self._state.set_opened(self._connection_name, self._spec)
        handle.opened()

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        if handle == self._handle:
            self._window.settle(acks)

    def resize(self, handle: ChannelHandle, window: int) -> None:
        if handle == self._handle:
            self._window.size = window

    def close(self, handle: ChannelHandle, last_tag: int | None = None) -> None:
        if handle != self._handle:
            handle.ended()
            return
        client = self._client
        client.outbound += self._window.due_acks()
        # A dedicated session must go on collecting. RabbitMQ deletes any other's queue only after
        # it has hung up, and meanwhile refuses the publishes that are routed there.
        if self._spec.kind == "transient" and not client.disconnecting:
            client.unsubscribe(self._state.private.filters_of(self._spec), wait=False)
        client.queue_disconnect()
        self._state.set_opened(self._connection_name, None)
        self._handle, self._closing = None, (handle, monotonic() + _CLOSE_SECONDS)

    def probe(self, answer: Callable[[float | None], None]) -> None:
        if self._client.disconnecting:
            answer(None)
        else:
            # Ping after the acks, so that the events they make room for come before the pong.
            self._client.outbound += self._window.due_acks()
            self._probes.append((self._client.ping(), answer))

    def disconnect(self, *, graceful: bool) -> None:
        if self._gauge:
            self._gauge.close()
        # A channel that was closed has sent its DISCONNECT already.
        super().disconnect(graceful=graceful and not (self._used and self._handle is None))

    def _connect(self, context: MqttContext) -> MqttClient:
        spec, state = self._spec, self._state
        seen = state.was_opened(self._connection_name, spec)
        if spec.dedicated:
            client = _sessions.open_dedicated(context, spec, self._connection_name)
            seen = seen and client.connack.session_present
        else:
            client = _sessions.open_transient(context, spec, retained=spec.retained and not seen)
        decoder = MqttDecoder(spec, state.private, v5=state.v5, max_size=state.broker.max_size)
        # Only version 5 can ask the broker not to send retained events again.
        replayed = seen and not state.v5
        self._window = self._make_window(decoder, replayed)
        return client

    def _make_window(self, decoder: MqttDecoder, replayed: bool) -> ReceiveWindow:
        return ReceiveWindow(decoder, retained=self._spec.retained, replayed=replayed)

    def _turn(self) -> Wait:
        client, window, handle = self._client, self._window, self._handle
        if client.disconnecting:
            return self._await_hangup()
        if not window.is_full:
            client.read()
        if client.inbound:
            window.hold(client.take())
        if handle is not None and window.held and (deliveries := window.release(handle)):
            handle.deliver(deliveries)
        if window.is_full and (dropped := window.shed()):
            self._listener.dropped(dropped, "overflow")
        acks = window.due_acks()
        client.outbound += acks
        if self._probes:
            self._answer_probes(more=bool(acks))
        wait = client.finish_turn(reading=not window.is_full)
        return self._gauge.turn(window.unacked, wait) if self._gauge else wait

    def _answer_probes(self, *, more: bool) -> None:
        window = self._window
        due = 0.0 if more else None
        if window.held:
            due = 0.0 if window.size else math.inf
        # Nothing is read while the window is full, so no pong would come.
        while self._probes and (window.is_full or self._probes[0][0] <= self._client.pongs):
            self._probes.popleft()[1](due)

    def _await_hangup(self) -> Wait:
        """End the channel once the broker hangs up: the acks are read, and the session is free."""
        client = self._client
        while self._probes:
            self._probes.pop()[1](None)
        if self._closing is not None:
            handle, deadline = self._closing
            with suppress(Setback):
                client.read()
                client.take()
                if (left := deadline - monotonic()) > 0:
                    wait = client.finish_turn()
                    return wait._replace(timeout=left if wait.timeout is None else 0)
            self._closing = None
            handle.ended()
        return Wait(None, read=False)

    def _conflict_text(self) -> str:
        shares = self._client.connack.shares
        return super()._conflict_text() if shares else _sessions.no_sharing(self._spec)
