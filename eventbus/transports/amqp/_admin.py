"""Deleting a source, and listing, replaying and discarding its dead letters. All of it blocks."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

from actors import headers as reserved_headers
from actors.messages import Confirmed, Declined, Ended
from actors.model import Outgoing, ToQueue
from actors.ports import ChannelHandle, Delete, ListDead, MoveDead, Outage, Refusal
from actors.promise import Promise
from eventbus.transports._amqp_common import RETURNS
from eventbus.transports.amqp import _codec, _frames
from eventbus.transports.amqp._connection import Listener
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._publisher import AmqpPublisher
from eventbus.transports.amqp._topology import dead_name, retry_names

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.model import Message, QueueSpec
    from actors.ports import AdminOperation
    from eventbus.transports.amqp._frames import AmqpCall
    from eventbus.transports.amqp._session import AdminResult, AmqpSession

_TIMEOUT = 30.0
_BATCH = 50
# A quorum queue's client reorders its commands once 32 of them are unanswered.
_RETURNS_AT_ONCE = 16
_MOST_POLLS = 200


def perform(session: AmqpSession, operation: AdminOperation) -> Sequence[Message] | int:
    """See `Transport.perform`."""
    if isinstance(operation, Delete):
        _delete(session, operation.queue)
        return 0
    letters = _Letters(session, operation.queue)
    if isinstance(operation, ListDead):
        return _list(letters, operation.limit)
    return _move(session, letters, operation)


def _wait(session: AmqpSession, done: Callable[[], object]) -> None:
    if not session.connection.run_until(done, time.monotonic() + _TIMEOUT):
        raise Outage(f"{session.connection.login.label} did not answer within {_TIMEOUT:.0f} s.")


def _ask(session: AmqpSession, calls: Sequence[AmqpCall]) -> list[bytes]:
    answers: list[AdminResult] = []
    session.admin.ask(calls, answers.append)
    _wait(session, lambda: answers)
    if isinstance(answers[0], CloseReason):
        raise Refusal(f"The broker refused it: {answers[0].text}")
    return answers[0]


def _delete(session: AmqpSession, spec: QueueSpec) -> None:
    calls = [_frames.delete_queue(spec.name)]
    if spec.owned:
        calls.append(_frames.delete_queue(dead_name(spec.name)))
        # A user's rights may name only the retry queues that are in use.
        calls += [
            _frames.delete_queue(name)._replace(tolerates="ACCESS_REFUSED")
            for name in retry_names(spec.name)
        ]
    _ask(session, calls)


def _list(letters: _Letters, limit: int) -> list[Message]:
    found: list[Message] = []
    # A quorum queue puts what is returned behind what was returned earlier, so take all of that.
    while letters.left and (len(found) < limit or letters.among_returned):
        for letter in letters.take(limit - len(found) if len(found) < limit else _BATCH):
            letters.keep(letter)
            if len(found) < limit:
                found.append(letter.message)
    letters.put_back()
    return found


def _move(session: AmqpSession, letters: _Letters, operation: MoveDead) -> int:
    replayer = _Replayer(session, operation.queue) if operation.action == "replay" else None
    moved = 0
    while letters.left:
        chosen = []
        for letter in letters.take(_BATCH):
            if operation.ids is None or letter.message.id in operation.ids:
                chosen.append(letter)
            else:
                letters.keep(letter)
        failures = replayer.send([letter.message for letter in chosen]) if replayer else {}
        for index, letter in enumerate(chosen):
            if index not in failures:
                letters.remove(letter.tag)
                moved += 1
        if failures:
            raise Refusal(f"Replay stopped after {moved} events. {next(iter(failures.values()))}")
    letters.put_back()
    return moved


class _HeldLetter(NamedTuple):
    tag: int
    message: Message


class _Letters(Listener):
    """The dead letters that are there now. Those not removed go back when the connection ends."""

    def __init__(self, session: AmqpSession, spec: QueueSpec) -> None:
        self._session = session
        self._group = spec.name
        self._queue = dead_name(spec.name)
        self._taken: list[_HeldLetter] = []
        self._kept: list[int] = []
        self.among_returned = False
        self.left = self._found = self._ready()
        channel = session.connection.open(self)
        if channel is None:
            raise Refusal("The broker allows too few channels. Raise its channel_max.")
        self._channel = channel

    def take(self, most: int) -> list[_HeldLetter]:
        """The next ones. There may be none although some are left."""
        count = min(most, self.left, _BATCH)
        self.left -= count
        replies = self._channel.call([_frames.get(self._queue)] * count)
        _wait(self._session, lambda: len(replies) == count)
        if replies[-1][:4] != _frames.GET_OK:
            self.left = 0
        taken, self._taken = self._taken, []
        return taken

    def keep(self, letter: _HeldLetter) -> None:
        self._kept.append(letter.tag)

    def remove(self, tag: int) -> None:
        self._session.connection.out.append(_frames.ack(self._channel.number, tag))

    def put_back(self) -> None:
        """Return those that are kept, in order, and see that the broker has done so."""
        if not self._found:
            return
        ready = self._ready_here()
        for start in range(0, len(self._kept), _RETURNS_AT_ONCE):
            tags = self._kept[start : start + _RETURNS_AT_ONCE]
            frames = [_frames.reject(self._channel.number, tag, requeue=True) for tag in tags]
            self._session.connection.out.extend(frames)
            wanted = ready + len(tags)
            if not any((ready := self._ready_here()) >= wanted for _ in range(_MOST_POLLS)):
                return  # Somebody else takes them, so their order is not ours to keep.

    def _ready(self) -> int:
        call = _frames.find_queue(self._queue)._replace(tolerates="no queue")
        return _frames.ready_count(_ask(self._session, [call]))

    def _ready_here(self) -> int:
        """On the channel of the acks and rejects, so that it comes after them."""
        replies = self._channel.call([_frames.find_queue(self._queue)])
        _wait(self._session, lambda: replies)
        return _frames.ready_count(replies)

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        _, tag, _, key = _codec.envelope(method)
        message, headers, cause = _codec.parse(key, properties, body)
        self.among_returned = bool(headers.get(RETURNS))
        if letter := _codec.dead_letter(message, headers, cause, self._group):
            self._taken.append(_HeldLetter(tag, letter))
        else:
            self.remove(tag)

    def on_closed(self, reason: CloseReason | None) -> None:
        if reason:
            raise Refusal(f"The broker refused it: {reason.text}")


class _Replayer:
    """Publishes to a source's queue, and never declares it: only its name may be known."""

    def __init__(self, session: AmqpSession, spec: QueueSpec) -> None:
        self._session = session
        self._target = ToQueue(spec._replace(owned=False))
        self._next = 0
        self._outcomes: dict[int, str | None] = {}
        self._publisher = AmqpPublisher(session, ChannelHandle("", None, 0, self._hear))
        self._publisher.begin()

    def send(self, letters: list[Message]) -> dict[int, str]:
        """Returns why some failed, by index."""
        first, self._next = self._next, self._next + len(letters)
        self._outcomes.clear()
        batch = [
            Outgoing(self._target, reserved_headers.replayed(letter), Promise())
            for letter in letters
        ]
        self._publisher.publish(first, batch)
        _wait(self._session, lambda: len(self._outcomes) == len(batch))
        return {number - first: text for number, text in self._outcomes.items() if text}

    def _hear(self, news: object) -> None:
        if isinstance(news, Confirmed):
            self._outcomes.update(dict.fromkeys(news.numbers))
        elif isinstance(news, Declined):
            self._outcomes[news.number] = news.failure.text
        elif isinstance(news, Ended) and news.cause:
            raise news.cause
