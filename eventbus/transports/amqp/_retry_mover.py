"""Returns due retries from classic retry queues, with confirms.

RabbitMQ returns a retry when it expires, but from a classic queue it does so without a confirm, and
drops it if the target is full under a `reject-publish` policy. No client can see that policy. So a
retry says in a header when it is due, and any running member then moves it. It expires later, for
the case that no member does.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from pyrsistent import pmap

from actors.headers import ATTEMPT, moment
from actors.model import Message, Outgoing, QueueSpec, ToQueue, ToRetry
from actors.supervision._clock import monotonic, wall_time
from eventbus.transports._amqp_common import LIFE_LEFT, RETRY_DUE, RETURNS
from eventbus.transports.amqp import _codec, _frames
from eventbus.transports.amqp._batch_publisher import BatchPublisher
from eventbus.transports.amqp._connection import AmqpChannel, Listener
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._session import AmqpSession
from eventbus.transports.amqp._topology import Layout, retry_name

log = logging.getLogger("eventbus")

_GRACE = 5.0
"""The least time from when a retry is due until it expires."""
_SECONDS_EACH = 0.01
"""What each retry ahead of it adds to that, so that a long queue is worked through in time."""
_POLL, _LONGEST_SLEEP = 0.5, 60.0
_LEAST_CHANNELS = 4
"""The mover's two, and those for events and for announcements."""
_MOST_GETS = 32
_MOST_HELD, _MOST_BYTES = 500, 8 << 20


class RetryQueue(NamedTuple):
    """One of a queue's retry queues."""

    target: str
    """The queue to which its retries return."""
    delay: float
    """The longest delay, before jitter, for which the subscription uses it."""

    @property
    def name(self) -> str:
        """Its name on the broker."""
        return retry_name(self.target, self.delay)

    @property
    def expiry(self) -> float:
        """When its retries expire. It is the same for all, or one could expire behind the head."""
        return max(1.2 * self.delay, 1.1 * self.delay + _GRACE)


def retry_queues(spec: QueueSpec, layout: Layout) -> list[RetryQueue]:
    """The retry queues of a subscription."""
    queues = _by_name(spec.name, spec.delays)
    return [queue for name, queue in queues.items() if name in layout.queues]


@lru_cache(1024)
def _by_name(target: str, steps: tuple[float, ...]) -> dict[str, RetryQueue]:
    return {retry_name(target, step): RetryQueue(target, step) for step in sorted(steps)}


class RetryMoves:
    """What a bus's consuming connection shares with the `RetryMover` on its publishing one."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        self.unmovable: set[str] = set()
        """The retry queues that are left to the broker: quorum ones, and forbidden ones."""
        self.noticed: deque[RetryQueue] = deque(maxlen=65_536)
        self.moving = False
        """Whether the mover may hold retries, which are then in no queue's count."""
        self.rounds = 0
        """How many rounds the mover has begun."""

    def notice(self, queue: RetryQueue) -> None:
        """Tell the mover that a queue may hold retries, perhaps those of a member that is gone."""
        if queue.name not in self.unmovable:
            self.noticed.append(queue)
            self.wake()


class _HeldRetry(NamedTuple):
    """A message that the mover holds, with its headers as they are on the wire."""

    tag: int
    message: Message
    headers: dict[str, Any]
    due_in: float | None
    """None if it does not say, and is left to expire."""

    @property
    def is_due(self) -> bool:
        return self.due_in is not None and self.due_in <= 0


class RetryMover(Listener):
    """Works in rounds. Each takes the due retries from the head of one queue, and passes them on.

    A retry that its target refuses goes to the back of its retry queue, and waits once more.
    """

    _queue: RetryQueue

    def __init__(self, session: AmqpSession, shared: RetryMoves) -> None:
        self._session, self._shared = session, shared
        self._channel: AmqpChannel | None = None
        self._publisher: BatchPublisher | None = None
        self._next_looks: dict[RetryQueue, float] = {}
        self._held: dict[int, _HeldRetry] = {}
        self._lengths: Counter[str] = Counter()
        """About how many retries each queue has."""
        self._stopped = session.connection.login.channel_max <= _LEAST_CHANNELS
        self._warnings: set[tuple[str, str]] = set()

    def park(self, outgoing: Outgoing, target: ToRetry, step: float) -> Outgoing:
        """Prepare a retry that is about to be sent to its retry queue."""
        spec, message = target.queue, outgoing.message
        name = retry_name(spec.name, step)
        if (
            self._stopped
            or name in self._shared.unmovable
            or self._session.topology.is_quorum(spec)
        ):
            return outgoing
        queue = _by_name(spec.name, (*spec.delays, step))[name]
        # Jitter may add a fifth to a delay. Half of that is given up, as time in which to move it.
        delay, expiry = (step + target.delay) / 2, self._expiry_of_next(queue)
        self._session.after(min(delay, _POLL), partial(self._notice, queue))
        # The encoder takes the whole wait off the event's own lifetime.
        expires = None if message.expires is None else message.expires + expiry - delay
        headers = message.headers.set(RETRY_DUE, _due_header(delay, message.attempt))
        message = message._replace(headers=headers, expires=expires)
        return outgoing._replace(target=target._replace(delay=expiry), message=message)

    def turn(self) -> None:
        """Take the notices of the consuming connection."""
        while self._shared.noticed:
            self._notice(self._shared.noticed.popleft())

    def stop(self) -> None:
        """Begin no more rounds."""
        self._stopped = True

    def _expiry_of_next(self, queue: RetryQueue) -> float:
        self._lengths[queue.name] += 1
        return queue.expiry + (self._lengths[queue.name] - 1) * _SECONDS_EACH

    def _warn_once(self, text: str, queue: str, failures: dict[int, str]) -> None:
        if failures and (text, queue) not in self._warnings:
            self._warnings.add((text, queue))
            log.warning(text, queue, next(iter(failures.values())))

    def _notice(self, queue: RetryQueue) -> None:
        if queue not in self._next_looks:  # Otherwise its head is known, and holds up the rest.
            self._look(queue, 0)

    def _look(self, queue: RetryQueue, wait: float) -> None:
        wait = min(wait, _LONGEST_SLEEP)
        if (at := monotonic() + wait) < self._next_looks.get(queue, math.inf):
            self._next_looks[queue] = at
            self._session.after(wait, self._begin_round)

    def _begin_round(self) -> None:
        shared, now = self._shared, monotonic()
        if shared.moving or self._stopped:
            return
        if (queue := next((q for q, at in self._next_looks.items() if at <= now), None)) is None:
            return
        del self._next_looks[queue]
        self._channel = self._channel or self._session.connection.open(self)
        if self._channel is None:
            self._next_looks.clear()
            return
        self._queue, shared.moving = queue, True
        shared.rounds += 1
        self._fetch(self._channel, 1)

    def _fetch(self, channel: AmqpChannel, count: int) -> None:
        done = partial(self._on_fetched, channel, self._lengths[self._queue.name])
        channel.call([_frames.get(self._queue.name)] * count, done)

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        _, tag, _, _, key = _codec.envelope(method)
        message, headers, cause = _codec.parse(key, properties, body)
        if RETURNS in headers:  # Only a quorum queue counts, and each look would add to that.
            self._shared.unmovable.add(self._queue.name)
        due_in = _take_due(headers)
        self._held[tag] = _HeldRetry(tag, message, headers, None if cause else due_in)

    def _on_fetched(self, channel: AmqpChannel, length_then: int, replies: list[bytes]) -> None:
        held = self._held.values()
        due = [retry for retry in held if retry.is_due]
        left = _frames.left_after_get(replies[-1])
        self._lengths[self._queue.name] += left - length_then  # Those parked since still count.
        if left and len(due) == len(held):
            if len(held) < _MOST_HELD and sum(len(one.message.body) for one in held) < _MOST_BYTES:
                self._fetch(channel, min(len(held), _MOST_GETS))
                return
            self._look(self._queue, 0)
        copies = {one.tag: _copy(one, self._queue.target, one.headers, None) for one in due}
        self._send(channel, self._queue.target, copies, self._park_again)

    def _park_again(self, channel: AmqpChannel, refused: dict[int, str]) -> None:
        queue, copies = self._queue, {}
        text = "Retries cannot return to %r, so they wait for another delay. %s"
        self._warn_once(text, queue.target, refused)
        for tag in refused:
            headers = self._held[tag].headers
            headers[RETRY_DUE] = _due_header(queue.delay, headers.get(ATTEMPT))
            if isinstance(life := headers.get(LIFE_LEFT), int):
                headers[LIFE_LEFT] = life - round(queue.delay * 1000)
            expires = monotonic() + self._expiry_of_next(queue)
            copies[tag] = _copy(self._held[tag], queue.name, headers, expires)
        if refused:
            self._session.after(_POLL, partial(self._notice, queue))
        self._send(channel, queue.name, copies, self._requeue_rest)

    def _requeue_rest(self, channel: AmqpChannel, refused: dict[int, str]) -> None:
        text = "Retries cannot wait again in %r, and RabbitMQ drops those that expire meanwhile. %s"
        self._warn_once(text, self._queue.name, refused)
        if (head := next(iter(self._held.values()), None)) is not None:
            if self._queue.name not in self._shared.unmovable:
                self._look(self._queue, _POLL if head.is_due else head.due_in or _POLL)
            rejects = (_frames.reject(channel.number, tag, requeue=True) for tag in self._held)
            self._session.connection.out.extend(rejects)
        channel.call([_frames.SYNC], lambda _: self._end_round())

    def _end_round(self) -> None:
        self._held.clear()
        self._shared.moving = False
        self._begin_round()

    def _send(
        self,
        channel: AmqpChannel,
        queue: str,
        copies: dict[int, Message],
        then: Callable[[AmqpChannel, dict[int, str]], None],
    ) -> None:
        """Publish copies, and ack the originals of those confirmed. `then` gets the rest."""
        tags = list(copies)

        def on_answers(failures: dict[int, str]) -> None:
            if channel.closing:  # The originals are back in their queue.
                return
            for tag in (tag for index, tag in enumerate(tags) if index not in failures):
                del self._held[tag]
                self._session.connection.out.append(_frames.ack(channel.number, tag))
            then(channel, {tags[index]: why for index, why in failures.items()})

        if not copies:
            on_answers({})
            return
        if self._publisher is None or self._publisher.ended:
            self._publisher = BatchPublisher(self._session)
        self._publisher.send(
            ToQueue(QueueSpec("queue", queue, owned=False)),
            list(copies.values()),
            lambda failures: self._session.after(0, partial(on_answers, failures)),
        )

    def on_closed(self, reason: CloseReason | None) -> None:
        if reason and reason.is_forbidden():
            self._shared.unmovable.add(self._queue.name)
            log.info("RabbitMQ is left to return retries, without confirms: %s", reason.text)
        self._channel = None
        if self._publisher and self._publisher.busy:  # Its answers would pass for the next round's.
            self._publisher.close()
            self._publisher = None
        self._end_round()


def _due_header(delay: float, attempt: object) -> str:
    return f"{wall_time() + delay!r} {attempt}"


def _take_due(headers: dict[str, Any]) -> float | None:
    """Remove the header, and return the seconds until it is due. None for another attempt's."""
    text, _, attempt = str(headers.pop(RETRY_DUE, "")).partition(" ")
    due = moment(text) if attempt == str(headers.get(ATTEMPT)) else None
    return None if due is None else due - wall_time()


def _copy(retry: _HeldRetry, queue: str, headers: dict[str, Any], expires: float | None) -> Message:
    return retry.message._replace(topic=queue, headers=pmap(headers), expires=expires)
