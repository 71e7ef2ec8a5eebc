"""The sources that the answers to one run's requests come by."""

from __future__ import annotations

import itertools
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from actors import promise as promises
from actors.control import SubscriptionControl
from actors.plan import ConsumerSpec, SubscriptionSpec
from actors.policy import Policy
from actors.values import QueueSpec
from eventbus._brokers._links import adapter
from eventbus._errors import raise_problems

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.effects import Verdict
    from actors.lease import Lease
    from actors.plan import BrokerClient
    from actors.runtime import Runtime
    from actors.supervision import Ref
    from actors.values import DeadLetterCause, Delivery, Message

_WINDOW = 1000


class ReplySource(NamedTuple):
    """Where the answers come on one link."""

    broker: str
    address: str
    key: str
    """Its key in the plan."""
    ended: promises.Promise


class Replies:
    """One source for each link, opened by its first request. Needs the engine's lock.

    They are in the Runtime's plan and not in the bus's. So they end with this run, and are not
    among the application's subscriptions.
    """

    def __init__(
        self,
        runtime: Runtime,
        token: str,
        answered: Callable[[Delivery], None],
        ended: Callable[[ReplySource], None],
    ) -> None:
        self.runtime = runtime
        self._token = token
        self._handler = _Answers(answered)
        self._numbers = itertools.count(1)
        self._ended = ended
        self._open: dict[str, ReplySource] = {}

    def source(self, broker: BrokerClient) -> ReplySource:
        """What is published on this link from now on waits until the source is bound."""
        address, known = adapter(broker).reply_address(self._token), self._open.get(broker.name)
        if known is not None and known.key in self.runtime.plan.subscriptions:
            if known.address == address:
                return known
            self.runtime.unlisten(known.key)  # The connector has moved to another protocol.
        source = QueueSpec("replies", address, prefetch=_WINDOW)
        raise_problems(adapter(broker).queue_problems(source))
        key = f"$replies{next(self._numbers)}"
        control = SubscriptionControl(
            key, "replies", Policy(prefetch=_WINDOW), self._handler, workers=1
        )
        self.runtime.listen(
            SubscriptionSpec(
                key, (ConsumerSpec(f"{key}/{broker.name}", broker.name, source),), control
            )
        )
        opened = self._open[broker.name] = ReplySource(broker.name, address, key, control.drained)
        promises.when_resolved(opened.ended, lambda: self._ended(opened))
        return opened


class _Answers:
    """A `Handler` that is its own `Executor`: handing an answer over is too quick to need a
    Worker.
    """

    def __init__(self, answered: Callable[[Delivery], None]) -> None:
        self._answered = answered

    def run(self, lease: Lease) -> None:
        began = monotonic()
        for serial, delivery in lease.take_all():
            self._answered(delivery)
            lease.control.items.append(serial)
        lease.finish(monotonic() - began)

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        self._answered(delivery._replace(cause=cause))

    def executor(self, control: SubscriptionControl, parent: Ref) -> _Answers:
        return self

    def key(self, delivery: Delivery) -> None:
        return None

    def identify(self, message: Message) -> None:
        return None

    def observed(self) -> bool:
        return False

    def abort(self, lease: Lease) -> bool:
        return False

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None: ...

    def finished(self, lease: Lease) -> None: ...

    def exited(self, ref: Ref) -> None: ...

    def drain(self) -> None: ...

    def close(self) -> None: ...
