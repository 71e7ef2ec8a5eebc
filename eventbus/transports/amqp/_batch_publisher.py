"""Publishing with confirms, for code that has no Channel actor."""

from collections.abc import Callable, Sequence
from typing import cast

from actors.messages import ChannelHandle, Confirmed, Declined, Ended
from actors.model import Message, Outgoing, Target
from actors.promise import Promise
from actors.supervision import Ref, Setback
from eventbus.transports.amqp._publisher import AmqpPublisher
from eventbus.transports.amqp._session import AmqpSession


class BatchPublisher:
    """Publishes one batch at a time, on a channel of its own."""

    def __init__(self, session: AmqpSession) -> None:
        self.ended: Setback | None = None
        """Why its channel is gone. Every batch then fails."""
        self._size = 0
        self._outcomes: dict[int, str | None] = {}
        self._done: Callable[[dict[int, str]], None] | None = None
        # This object stands in for the reference of the Channel actor.
        self._publisher = AmqpPublisher(session, ChannelHandle("", None, cast("Ref", self)))
        self._publisher.open_channel()

    @property
    def busy(self) -> bool:
        """Whether a batch awaits answers."""
        return self._done is not None

    def send(
        self, target: Target, messages: Sequence[Message], done: Callable[[dict[int, str]], None]
    ) -> None:
        """Publish the messages in order. `done` is told why some failed, by index.

        It is called while the publisher is at work, so it must not itself call `send`.
        """
        self._size, self._outcomes, self._done = len(messages), {}, done
        self._publisher.publish(0, [Outgoing(target, one, Promise()) for one in messages])
        self._finish()

    def close(self) -> None:
        """Close the channel. A batch that is under way is never answered."""
        self._done = None
        self._publisher.close()

    def tell(self, message: object) -> None:
        """Receive a message that the publisher would send to its Channel actor."""
        if isinstance(message, Confirmed):
            self._outcomes.update(dict.fromkeys(message.numbers))
        elif isinstance(message, Declined):
            self._outcomes[message.number] = message.failure.text
        elif isinstance(message, Ended):
            self.ended = message.reason
        self._finish()

    def _finish(self) -> None:
        if self.ended:
            self._outcomes = dict.fromkeys(range(self._size), str(self.ended)) | self._outcomes
        if (done := self._done) and len(self._outcomes) == self._size:
            self._done = None
            done({index: text for index, text in self._outcomes.items() if text})
