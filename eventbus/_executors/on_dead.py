"""Calls the application's `on_dead`, as a handler is called, but with no event to settle."""

import logging
from collections.abc import Sequence
from contextvars import copy_context
from functools import partial

from actors import headers as reserved
from actors.log import log_event
from actors.model import Message
from actors.promise import Promise
from actors.subscription.control import SubscriptionControl
from eventbus._executors.decode import EventDecoder
from eventbus._executors.invoke import HandlerInvoker
from eventbus._executors.loop import LoopProvider
from eventbus._executors.thread import ThreadRunner
from eventbus._options import OnDead


class DeadLetterCaller:
    """Calls `on_dead` for one invoker, on the subscription's DeadLetterWorker."""

    def __init__(self, function: OnDead, invoker: HandlerInvoker, loops: LoopProvider) -> None:
        self._function = function
        self._invoker = invoker
        self._loops = loops
        self._variables = partial(loops.variables, copy_context(), loops.context)
        decoding = invoker.decoder.decoding
        self._has_topics = bool(decoding.patterns)
        # As `Bus.dead_letters` reads them, since the data may not fit the handler's type.
        self._decoder = EventDecoder(decoding._replace(patterns=(), data_type=None, lenient=True))
        self._decoder.name(invoker.name)

    def __call__(self, control: SubscriptionControl, message: Message) -> Sequence[Promise]:
        invoker, group = self._invoker, str(message.headers[reserved.DEAD_GROUP])

        def notify(_: object) -> object:
            letter = self._decoder.dead_letter(group, message, has_topic=self._has_topics)
            return self._function(letter)

        def failed(error: BaseException) -> None:
            attempt = reserved.count(message.headers[reserved.DEAD_ATTEMPTS])
            text = "The on_dead of %r failed on event %r. The dead letter stays."
            event, name = message._replace(attempt=attempt), invoker.name
            log_event(logging.ERROR, event, name, text, name, message.id, error=error)
            invoker.on_dead_failed(error)

        runner = ThreadRunner(invoker, notify, (), control, self._loops, self._variables())
        return runner.call(None, failed)
