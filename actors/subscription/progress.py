"""Names the cause when a subscription makes no progress. With no cause, it is not stalled.

These are no causes: a pause, a call that has not timed out, and waiting for the rate, a batch, a
retry, a manual ack, an open breaker or a stream's reader. A busy key is a cause only once the
events behind it keep other keys out.
"""

from collections.abc import Callable, Mapping

from actors.health import HealthRegistry
from actors.messages import ChannelHandle
from actors.plan import SubscriptionSpec
from actors.stall import CHECK_EVERY, Stall, StallDetector
from actors.subscription.control import SubscriptionControl
from actors.subscription.dispatch import Dispatcher
from actors.subscription.tracker import DeliveryTracker
from actors.supervision import Actor

_BLOCKED_KEY = (
    "The events behind a blocked key fill its prefetch window, so other keys get none. That key's "
    "call hangs or is slow, or waits for a retry or an ack. Fix that, or raise prefetch; on MQTT, "
    "raise the broker's limit of unacknowledged messages too."
)
_BROKER_BEHIND = (
    "Its broker neither delivers nor answers on its channel. Check the network, and the broker's "
    "load. If it holds thousands of events, as behind a blocked key, lower prefetch: RabbitMQ is "
    "slow to apply acks that skip them."
)
_UNKNOWN_SPAN_CHECKS = 60
"""After so many checks with no progress, an unknown limit is presumed, such as one in bytes."""
_REDELIVERY_CHECKS = 6
"""An event that was put back, and has not come again after so many checks, is another member's."""
_NOT_RENEWED = (
    "Its broker has not confirmed for some time that its partitions are still its own, so it "
    "starts no call. Check the network, and the broker's load."
)


class ProgressMonitor:
    """Tells the `StallDetector` of one Subscription what it needs to know, on that actor's thread.

    `windows` is a live view of the Subscription's channels. `helpers` says what holds up its
    Classifier or its DeadLetterWorker.
    """

    def __init__(
        self,
        actor: Actor,
        spec: SubscriptionSpec,
        control: SubscriptionControl,
        tracker: DeliveryTracker,
        dispatcher: Dispatcher,
        windows: Mapping[ChannelHandle, int],
        helpers: Callable[[], str | None],
        health: HealthRegistry,
    ) -> None:
        self.caps: dict[ChannelHandle, int] = {}
        """The largest window of each channel that cannot take whatever window it is given."""
        subject = f"Subscription {spec.name!r}"
        self._detector = StallDetector(actor, spec.key, subject, health, self._diagnose)
        self._control = control
        self._tracker = tracker
        self._dispatcher = dispatcher
        self._windows = windows
        self._helpers = helpers
        self._health = health
        self._behind: set[ChannelHandle] = set()
        """The channels on which the broker is late with an answer."""
        self._keyed = spec.policy.keyed
        self._progress = 0
        self._check_is_due = False
        self._checks_holding_none = 0

    def set_behind(self, handle: ChannelHandle, behind: bool) -> None:
        """Note whether the broker is late with an answer on a channel."""
        self._behind.add(handle) if behind else self._behind.discard(handle)

    def lost(self, handle: ChannelHandle) -> None:
        """Forget a channel that has ended."""
        self.caps.pop(handle, None)
        self._behind.discard(handle)

    def update(self, *, unclassified: bool, blocked: bool) -> None:
        """Call this after each turn. With a `blocked` partition, no progress counts."""
        tracker, dispatcher, detector = self._tracker, self._dispatcher, self._detector
        if tracker.held:
            self._checks_holding_none = 0
        if self._check_is_due:
            self._check_is_due = False
            detector.check()
        if why := dispatcher.exhausted():
            detector.report(Stall(why, needs_restart=True))
            return
        if detector.stall is not None and detector.stall.needs_restart:
            detector.report(None)
        queued = tracker.ready or tracker.keys.behind or unclassified or tracker.no_room
        begun = dispatcher.calling or tracker.publishing() or tracker.refusal() or tracker.notifying
        held = self._keyed and tracker.held
        waiting = bool(begun or ((queued or held or self._behind) and self._control.open))
        # A slow key that moves under a hundredth of its backlog still keeps other keys out.
        least = tracker.keys.behind // 100
        if not blocked and (
            not least or tracker.progress - self._progress >= least or tracker.ready
        ):
            self._progress = tracker.progress
        detector.update(waiting=waiting, progress=self._progress)

    def check(self) -> None:
        """Look for a stall at the end of this turn. It answers the `CheckProgress` timer."""
        tracker, detector = self._tracker, self._detector
        self._checks_holding_none += not tracker.held
        if self._checks_holding_none >= _REDELIVERY_CHECKS:
            tracker.no_room = None
        # Not before the turn's end, or a window that is about to grow would count as full.
        self._check_is_due = True
        # The window must not wait for the end of a slow call to learn that calls are slow.
        if detector.quiet_checks == 1 and tracker.ready and self._dispatcher.calling:
            self._dispatcher.flow_control.observe(1, CHECK_EVERY)

    def _diagnose(self) -> Stall | None:
        if why := self._dispatcher.exhausted():
            return Stall(why, needs_restart=True)
        return Stall(cause) if self._control.open and (cause := self._cause()) else None

    def _cause(self) -> str | None:
        tracker, dispatcher = self._tracker, self._dispatcher
        if not self._control.may_call:
            return _NOT_RENEWED
        if obstacle := self._helpers() or dispatcher.obstacle():
            return obstacle
        if refusal := tracker.refusal():
            return f"A dead letter cannot be kept, so its event stays unsettled. {refusal}"
        if tracker.publishing() and (away := self._absent_destination()):
            return f"Its acks wait for what it has published, which {away} does not confirm."
        if tracker.no_room is not None:
            return f"Its handler cannot go on, so its events are put back. {tracker.no_room}"
        if not dispatcher.starving:
            return None
        if self._keyed and any(map(self._is_full, self._windows)):
            return _BLOCKED_KEY
        return _BROKER_BEHIND if self._behind else None

    def _absent_destination(self) -> str | None:
        """The store or a broker, if publishing to it is reported as not working."""
        for component in self._health.unready.copy().values():
            if component.role == "Store":
                return "the store"
            if component.outbound:
                return repr(str(component.broker).removeprefix("$"))
        return None

    def _is_full(self, handle: ChannelHandle) -> bool:
        """Whether a key keeps a channel from delivering more."""
        tracker = self._tracker
        held = [one for one in tracker.held.values() if one.origin == handle and one.tag]
        if not held:
            return False
        if tracker.keys.behind and len(held) >= self.caps.get(handle, self._windows[handle]):
            return True
        # Where acks keep their order, the broker also counts all that was settled after the oldest.
        oldest = min(held, key=lambda one: one.tag)
        limits, counted = oldest.origin.capabilities, tracker.last_tags[handle] - oldest.tag + 1
        if counted == len(held) and not tracker.keys.behind:
            return False
        if limits.usual_spans and self._detector.quiet_checks >= _UNKNOWN_SPAN_CHECKS:
            return counted >= min(limits.ack_span, *limits.usual_spans)
        if limits.usual_spans and handle in self.caps:  # The limit has been measured.
            return counted >= min(limits.ack_span, self.caps[handle])
        return counted >= limits.ack_span or counted in limits.usual_spans
