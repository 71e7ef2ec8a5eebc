"""A Subscription's part in a partitioned group: events' keys, windows, and hand-overs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from actors.messages import ChannelHandle, Wake
from actors.model import DeadLetterCause, Delivery, Origin
from actors.plan import Policy
from actors.subscription.control import SubscriptionControl
from actors.subscription.dispatch import Dispatcher
from actors.subscription.tracker import DeliveryState, DeliveryTracker
from actors.supervision import Actor

LONGEST_HAND_OVER = 10.0
"""How long a hand-over waits for a manual ack, or for the end of a call that has timed out."""


class _HandingOver(NamedTuple):
    serials: set[int]
    """The events of its partition that had begun, and may not be finished."""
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
        self.unsettled: Counter[Origin] = Counter()
        """How many deliveries each channel has brought that it has not been told to settle."""
        self._policy = policy
        self._control = control
        self._tracker = tracker
        self._dispatcher = dispatcher
        self._actor = actor
        self._handing_over: dict[ChannelHandle, _HandingOver] = {}
        self._sized_for: object = None

    def keyed(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """The deliveries with the keys that order them. An event with none waits for no other."""
        if not self._policy.doubly_keyed:
            return [replace(one, key=one.message.properties.key or object()) for one in deliveries]
        return [
            one
            if isinstance(one.key, DeadLetterCause)
            else replace(one, key=(one.message.properties.key or object(), one.key))
            for one in deliveries
        ]

    def hand_over(self, handle: ChannelHandle) -> None:
        """Start no more calls for a channel's partition. `handed_over` says when it may close."""
        self._dispatcher.revoke_all()
        self._tracker.withdraw(handle)
        leased = (job for lease in self._control.leases.values() for job in lease.granted)
        jobs = (*self._tracker.held.items(), *leased)
        # Also those of a channel that it has lost, whose calls still run.
        serials = {serial for serial, one in jobs if one.origin.queue == handle.queue}
        self._handing_over[handle] = _HandingOver(serials, self._tracker.now + LONGEST_HAND_OVER)
        self._actor.after(LONGEST_HAND_OVER, Wake())
        self._sized_for = None

    def handed_over(self) -> list[ChannelHandle]:
        """The channels whose last begun event has just been settled, and is out of its call."""
        done = [h for h, one in self._handing_over.items() if not self._waits_for_any(one)]
        for handle in done:
            del self._handing_over[handle]
        return done

    def joined(self, handle: ChannelHandle) -> int:
        """A Channel has started. Returns its window; -1 for the member's, which awaits one."""
        self._sized_for = None
        return handle.window if _is_partition(handle) else -1

    def lost(self, handle: ChannelHandle) -> None:
        """A Channel has ended."""
        self._handing_over.pop(handle, None)
        self.unsettled.pop(handle, None)
        self._sized_for = None

    def windows(self, total: int, live: Mapping[ChannelHandle, int]) -> dict[ChannelHandle, int]:
        """Share out a window, and return the channels whose share may have changed.

        What keeps the workers busy is shared evenly. The rest is for events that wait behind keys
        or for acks, and goes to the partitions that hold those.
        """
        tracker, dispatcher, unsettled = self._tracker, self._dispatcher, self.unsettled
        blocked = tracker.keys.behind and dispatcher.starving
        if (unchanged := total == self._sized_for) and not blocked:
            return {}
        self._sized_for = total
        taking = [one for one in live if _is_partition(one) and one not in tracker.withdrawn]
        shares = {one: int(total > 0 and not _is_partition(one)) for one in live}
        if total and self._policy.prefetch is not None:
            shares.update(dict.fromkeys(taking, total))
        elif total and taking:
            working = min(dispatcher.flow_control.working, total)
            least = min(working, self._control.workers * (self._policy.batch or 1))
            even, held = 1 + max(working // len(taking), least), unsettled.total() or 1
            shares.update(
                {one: even + (total - working) * unsettled[one] // held for one in taking}
            )
        # Each change costs the broker a round trip, so make none for a small difference.
        if unchanged and not any(shares[one] > live[one] <= unsettled[one] for one in taking):
            return {}
        return {one: n for one, n in shares.items() if not 0 < n <= live[one] <= 2 * n}

    def _waits_for_any(self, handing_over: _HandingOver) -> bool:
        tracker, (serials, deadline) = self._tracker, handing_over
        serials -= {s for s in serials if s not in tracker.held and not tracker.keys.holds(s)}
        if tracker.now < deadline:
            return bool(serials)
        by_hand = {s for s in serials if tracker.states.get(s) is DeliveryState.OPEN}
        return bool(serials - by_hand - self._dispatcher.timed_out)


def _is_partition(handle: ChannelHandle) -> bool:
    return handle.member is not None
