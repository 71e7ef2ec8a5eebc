"""Between a session and its channel: which deliveries go on, and when their acks may go out.
Pure.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from actors.values import Delivery
from eventbus.transports.mqtt._packets import DUP, PUBACK, RETAIN, puback, read_publish

if TYPE_CHECKING:
    from actors.messages import Acks
    from actors.ports import ChannelHandle
    from eventbus.transports.mqtt._decoder import MqttDecoder
    from eventbus.transports.mqtt._packets import Packet

MOST_HELD = 32 * 1024 * 1024
"""How many bytes may wait beyond the window. Then QoS 0 is dropped, or reading stops."""
_OVERHEAD = 160


class ReceiveWindow:
    """Holds what is beyond the channel's window, and acks in the order of arrival."""

    def __init__(self, decoder: MqttDecoder, *, retained: bool, replayed: bool) -> None:
        """`replayed` says that the retained events which this connect brings were seen before."""
        self.window = 0
        self.held: deque[Packet] = deque()
        self._held_bytes = 0
        self._may_shed = False
        self._decoder = decoder
        self._unwanted_flags: tuple[int, ...] = (RETAIN,) if replayed else ()
        if not retained:
            self._unwanted_flags = (RETAIN, RETAIN | DUP)
        self._tag = 0
        self._through = 0
        self._settled_early: set[int] = set()
        self._unacked: deque[tuple[int, int]] = deque()
        """A tag and a packet id. One that was not wanted has the tag of the one before it."""

    @property
    def is_full(self) -> bool:
        """Whether no more should be read."""
        return self._held_bytes > MOST_HELD

    def hold(self, packets: list[Packet]) -> None:
        """Keep what was read for `release`."""
        self.held.extend(packets)
        self._may_shed = self._may_shed or not all(first & 6 for first, _ in packets)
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
        decode = self._decoder.decode
        tag, last = self._tag, self._through + len(self._settled_early) + self.window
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
                    deliveries.append(Delivery(handle, tag, message, again, retained, cause))
            if packet_id:
                unacked.append((tag, packet_id))
        self._tag = tag
        self._held_bytes -= freed
        return deliveries

    def settle(self, acks: Acks) -> None:
        """A tag settled behind an open one frees its place in the window, but its ack waits."""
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
        unacked, through, acks = self._unacked, self._through, []
        while unacked and unacked[0][0] <= through:
            acks.append(puback(unacked.popleft()[1]))
        return b"".join(acks)
