"""The Channels of a partitioned group: one for the member, and one for each partition it holds."""

import logging
from collections import Counter
from typing import NamedTuple

from actors import messages
from actors.channel import ConsumeChannel
from actors.health import HealthRegistry, Readiness
from actors.model import Capabilities
from actors.partitions.ownership import Ownership, PartitionState
from actors.plan import ConsumerSpec
from actors.ports import BrokerClient, Outage, PartitionTaken, Refusal
from actors.subscription.control import IDLE_USED, SubscriptionControl
from actors.supervision import Backoff, Exit, Ref, Setback, Started
from actors.supervision._actor import Shutdown
from actors.supervision._clock import monotonic

log = logging.getLogger("eventbus")

_BACKOFF = Backoff(first=0.1, most=1.0)
_STOP = 1.0


class _Acquired(NamedTuple):
    """A partition's Channel has opened."""

    partition: int


class _TryAgain(NamedTuple):
    """A timer: this partition may be acquired again."""

    partition: int


class PartitionChannel(ConsumeChannel):
    """Consumes one partition. While its channel is open, the member has that partition's lock."""

    def __init__(
        self,
        partition: int,
        member: Ref,
        spec: ConsumerSpec,
        broker: BrokerClient,
        capabilities: Capabilities,
        connection: Ref,
        control: SubscriptionControl,
        health: HealthRegistry,
    ) -> None:
        own = ConsumerSpec(
            f"{spec.key}/{partition}", spec.broker, spec.queue._replace(partition=partition)
        )
        # Unhandled events go back only when the channel closes, and so all together and in order.
        in_order = capabilities._replace(requeue=False)
        super().__init__(own, broker, in_order, connection, control, health)
        self.partition = partition
        window = -(-control.window // (own.queue.partitions or 1))
        self._handle = self._handle._replace(window=window, member=member)

    def on_receive(self, message: object) -> None:
        match message:
            case messages.HandOver(None):
                self._control.send(messages.HandOver(self._handle))
            case messages.HandedOver():
                self.on_shutdown()
            case _:
                super().on_receive(message)

    def _opened(self) -> None:
        assert self._handle.member is not None
        self._handle.member.tell(_Acquired(self.partition))


class MemberChannel(ConsumeChannel):
    """Declares a partitioned group, follows its members, and runs a Channel for each partition.

    It takes only this member's share, and has no deliveries of its own. At a window of 0 it asks
    for no share.
    """

    hibernate_after = IDLE_USED

    def __init__(
        self,
        spec: ConsumerSpec,
        broker: BrokerClient,
        capabilities: Capabilities,
        connection: Ref,
        control: SubscriptionControl,
        health: HealthRegistry,
    ) -> None:
        super().__init__(spec, broker, capabilities, connection, control, health)
        self._arguments = spec, broker, capabilities, connection, control, health
        self._name = spec.queue.name
        self._ownership = Ownership(spec.queue.partitions or 1)
        self._channels: dict[Ref, PartitionChannel] = {}
        self._view: messages.Members | None = None
        self._failures: Counter[int] = Counter()
        self._setbacks: dict[int, Setback] = {}
        """Why each partition's Channel has failed, unless another member merely had the lock."""
        self._subscription_answered = False
        """Whether the Subscription has answered, and so knows of all earlier Channels' ends."""
        self._begun = self._leaving = False

    def on_receive(self, message: object) -> None:
        match message:
            case messages.Members(me, members):
                if self._view is None or self._view.members != members:
                    self._ownership.observe(me, members)
                self._view = message
            case messages.Resize():
                self._subscription_answered = True
                super().on_receive(message)
            case _Acquired(partition):
                self._ownership.opened(partition)
                self._failures.pop(partition, None)
                self._setbacks.pop(partition, None)
            case _TryAgain(partition):
                self._ownership.due(partition)
            case Exit(ref, error):
                self._channel_ended(self._channels.pop(ref).partition, error)
            case Started():
                pass
            case _:
                super().on_receive(message)

    def on_turn(self) -> None:
        if self._leaving:
            if not (self._channels or self._closing):
                self._close()
        elif self._subscription_answered and self._view is not None:
            self._control.set_members(self._view)
            self._rebalance()
            self._report()

    def on_shutdown(self) -> None:
        if not self._leaving:
            self._leaving = True
            for ref in self._channels:
                ref.tell(Shutdown())

    def on_stop(self) -> None:
        self._control.set_members(None)
        self._health.set_busy(self._key, None)
        for channel in self._channels.values():
            channel.stop()
        deadline = monotonic() + _STOP
        for channel in self._channels.values():
            channel.join(max(deadline - monotonic(), 0))
        super().on_stop()

    def _opened(self) -> None:
        self._broker.producer.admit(self._key)

    def _rebalance(self) -> None:
        acquire, release = self._ownership.moves()
        for partition in acquire:
            channel = PartitionChannel(partition, self.ref, *self._arguments)
            try:
                self._channels[channel.spawn(self.ref)] = channel
            except RuntimeError as error:
                self._channel_ended(partition, Outage(f"No thread can be started: {error}"))
        for ref, channel in self._channels.items() if release else ():
            if channel.partition in release:
                ref.tell(messages.HandOver(None))

    def _channel_ended(self, partition: int, error: BaseException | None) -> None:
        if error is not None and not isinstance(error, Setback):
            raise error  # So that the supervisor's budget applies.
        if not self._ownership.ended(partition) or self._leaving:
            return
        self._failures[partition] += 1
        backoff = error.backoff if isinstance(error, Refusal) else None
        self.after((backoff or _BACKOFF)._ceiling(self._failures[partition]), _TryAgain(partition))
        self._setbacks.pop(partition, None)
        if error is not None and not isinstance(error, PartitionTaken):
            self._setbacks[partition] = error

    def _report(self) -> None:
        """Set the state: ready once the free partitions are taken, even if others are awaited."""
        ownership, health = self._ownership, self._health
        missing = ownership.wanted - ownership.in_state(PartitionState.HELD)
        health.set_busy(self._key, 0.0 if missing and self._control.open else None)
        self._begun = self._begun or not ownership.in_state(PartitionState.ACQUIRING)
        if failed := sorted(missing & self._setbacks.keys()):
            setback = self._setbacks[failed[0]]
            state = Readiness.REFUSED if isinstance(setback, Refusal) else Readiness.DOWN
            if health.set(self._key, state, why := f"partition {failed[0]}: {setback}"):
                log.warning("%r on %s: %s", self._name, self._broker.name, why)
        elif self._begun:
            health.set(self._key, Readiness.READY, "open")
