"""A Subscription's part in a partitioned group: events' keys, windows, and hand-overs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

from msgspec.structs import replace

from actors.messages import ChannelHandle, Wake
from actors.model import Delivery, Origin
from actors.plan import Policy
from actors.subscription.control import SubscriptionControl
from actors.subscription.dispatch import Dispatcher
from actors.subscription.tracker import DeliveryState, DeliveryTracker
from actors.subscription.windows import PartitionWindows
from actors.supervision import Actor

LONGEST_HAND_OVER = 10.0
"""How long a hand-over waits for a manual ack, or for the end of a call that has timed out."""


class _HandingOver(NamedTuple):
    serials: set[int]
    """The partition's events that had begun, and may not be finished."""
    deadline: float


class PartitionIntake:
    """Looks after the Channels of one member's partitions, on its Subscription's thread."""

    def __init__(
        self,
        policy: Policy,
        control: SubscriptionControl,
        tracker: DeliveryTracker,
        dispatcher: Dispatcher,
        actor: Actor,
    ) -> None:
        self.windows = PartitionWindows[Origin]()
        self._policy = policy
        self._control = control
        self._tracker = tracker
        self._dispatcher = dispatcher
        self._actor = actor
        self._handing_over: dict[ChannelHandle, _HandingOver] = {}
        self._was_open: bool | None = None
        """Whether the subscription took events when all its channels were last given windows."""

    def keyed(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """The deliveries with the keys that order them. An event with no key waits for no other."""
        if not self._policy.doubly_keyed:
            return [replace(one, key=one.message.properties.key or object()) for one in deliveries]
        return [
            one
            if one.key_failure
            else replace(one, key=(one.message.properties.key or object(), one.key))
            for one in deliveries
        ]

    def hand_over(self, handle: ChannelHandle) -> None:
        """Start no more calls for a channel's partition. `handed_over` says when it may close."""
        self._dispatcher.revoke_all()
        self._tracker.withdraw(handle)
        leased = (job for lease in self._control.leases.values() for job in lease.granted)
        jobs = (*self._tracker.held.items(), *leased)
        # By queue, to include the calls that still run for a lost channel of this partition.
        serials = {serial for serial, one in jobs if one.origin.queue == handle.queue}
        self._handing_over[handle] = _HandingOver(serials, self._tracker.now + LONGEST_HAND_OVER)
        self._actor.after(LONGEST_HAND_OVER, Wake())
        self.windows.remove(handle)
        self._was_open = None

    def handed_over(self) -> list[ChannelHandle]:
        """The channels whose last begun event has just been settled, and is out of its call."""
        done = [h for h, one in self._handing_over.items() if not self._waits_for_any(one)]
        for handle in done:
            del self._handing_over[handle]
        return done

    def joined(self, handle: ChannelHandle) -> int:
        """Add a new Channel. Returns its window, or -1 so that the member's is always sent one."""
        self._was_open = None
        if handle.member is None:
            return -1
        self.windows.add(handle, handle.window)
        return handle.window

    def lost(self, handle: ChannelHandle) -> None:
        """Forget a Channel that has ended."""
        self._handing_over.pop(handle, None)
        self.windows.remove(handle)

    def resized(self, live: Collection[ChannelHandle]) -> dict[ChannelHandle, int]:
        """After a turn's settlements, the channels whose windows may have changed."""
        windows, is_open = self.windows, self._control.open
        flow_control = self._dispatcher.flow_control
        share, most = flow_control.partition_bounds(self._control.workers, len(windows))
        windows.set_share(share)
        if is_open and self._dispatcher.lacks_events:
            windows.grow(most)
        windows.review(self._tracker.now, surplus=len(self._tracker.ready) > flow_control.working)
        changed, windows.changed = windows.changed, {}
        if is_open is self._was_open:
            return cast(dict[ChannelHandle, int], changed) if is_open else {}
        self._was_open = is_open
        return {one: is_open * (windows.window(one) if one.member else 1) for one in live}

    def _waits_for_any(self, handing_over: _HandingOver) -> bool:
        tracker, (serials, deadline) = self._tracker, handing_over
        serials &= {*tracker.keys.holders_among(serials), *(serials & tracker.held.keys())}
        if tracker.now < deadline:
            return bool(serials)
        by_hand = {s for s in serials if tracker.states.get(s) is DeliveryState.OPEN}
        return bool(serials - by_hand - self._dispatcher.timed_out)
