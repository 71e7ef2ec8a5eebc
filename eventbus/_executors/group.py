"""The handler of a router's group: it gives each event to the handlers that match it, in turn."""

import copy
from collections.abc import Callable, Iterator, Sequence
from inspect import isawaitable
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from eventbus._addresses import without_classes
from eventbus._codecs import REFERENCE
from eventbus._errors import BusError
from eventbus._event import Event
from eventbus._executors.decode import Decoding, TopicDecoder
from eventbus._executors.handlers import (
    Compose,
    Composite,
    Fitted,
    data_layer,
    data_of,
    decoders_for,
)
from eventbus._executors.middleware import Function, chained
from eventbus._options import Middleware
from eventbus._topics import matches

_CACHED = 4096

_Call = tuple[Function, bool]
"""A handler wrapped in its own middleware, and whether to pass it the data or the event."""


class Member(NamedTuple):
    """One handler of a group."""

    address: object
    handler: Function
    middleware: tuple[Middleware, ...]
    patterns: tuple[str, ...] = ()
    """The handler's dotted patterns. `GroupHandler.fitted` fills in these and `takes_data`."""
    takes_data: bool = False


class GroupHandler(Composite):
    """The handlers of one group. The reply to a request is the first value that is not None."""

    def __init__(self, members: Sequence[Member], batch: bool = False) -> None:
        self.members = members
        self._batch = batch

    def functions(self) -> list[Middleware]:
        return [one for member in self.members for one in (member.handler, *member.middleware)]

    def fitted(self, decoding: Decoding, middleware: Sequence[Middleware], batch: bool) -> Fitted:
        members, decoders = [], []
        for address, handler, own, *_ in self.members:
            texts, _ = without_classes(address)
            texts = texts if isinstance(texts, list | tuple) else [texts]
            its = decoding._replace(patterns=tuple(p for p in decoding.patterns if p.text in texts))
            each, takes_data = decoders_for(address, handler, its, (*middleware, *own), batch=batch)
            decoders.append(each)
            patterns = tuple(pattern.dotted for pattern in its.patterns)
            members.append(Member(None, handler, own, patterns, takes_data))
        return Fitted(
            TopicDecoder(decoding, decoders), GroupHandler(members, batch), (*middleware,)
        )

    def blocking(self, compose: Compose, complete: Function) -> Function:
        table = _Table(self.members, compose, self._batch)

        def handle(given: Any) -> object:
            answer = None
            for call, argument in table.calls(given):
                if (value := call(argument)) is not None:
                    value = complete(value)
                    answer = value if answer is None else answer
            return answer

        def handle_one(event: Any) -> object:
            """As `handle`, and quicker for an event that has one handler."""
            if type(event) is not Event or event._readings:
                return handle(event)
            call, takes_data = table[event._delivery.message.topic][0]
            return call(event.data if takes_data else event)

        return handle_one

    def awaitable(self) -> Function:
        table = _Table(self.members, chained, self._batch)

        async def handle(given: Any) -> object:
            answer = None
            for call, argument in table.calls(given):
                value = call(argument)
                while value is not None and isawaitable(value):
                    value = await value
                answer = value if answer is None else answer
            return answer

        return handle


class _Table(dict[str, tuple[_Call, ...]]):
    """For each topic in recent use, the calls to make."""

    def __init__(self, members: Sequence[Member], compose: Compose, batch: bool) -> None:
        self._members = [(member.patterns, _call_of(member, compose)) for member in members]
        self._batch = batch

    def __missing__(self, topic: str) -> tuple[_Call, ...]:
        if len(self) >= _CACHED:
            self.clear()
        calls = self[topic] = tuple(
            call for patterns, call in self._members if any(matches(p, topic) for p in patterns)
        )
        return calls

    def calls(self, given: Any) -> Iterator[tuple[Callable[[Any], Any], object]]:
        """Yield each function to call, with its argument. A batch splits where handlers change."""
        events = given if self._batch else [given]
        for calls, alike in groupby(events, self._calls_for):
            run = list(alike)
            # All are made first, so that no handler sees what another has done to its data.
            copies = [[_as_read_by(index, one) for one in run] for index in range(len(calls))]
            for (call, takes_data), own in zip(calls, copies, strict=True):
                argument = own if self._batch else own[0]
                yield call, data_of(argument) if takes_data else argument

    def _calls_for(self, event: object) -> tuple[_Call, ...]:
        if not isinstance(event, Event):
            raise BusError(
                f"Middleware gave a router's group a {type(event).__name__}, and the group needs "
                "the event to choose its handlers. Pass the event to call_next."
            )
        return self[event._delivery.message.topic]


def _call_of(member: Member, compose: Compose) -> _Call:
    if not member.middleware:
        return member.handler, member.takes_data
    layers = *member.middleware, *[data_layer(member.handler)] * member.takes_data
    return compose(member.handler, layers), False


def _as_read_by(index: int, event: Event[Any]) -> Event[Any]:
    """The event as the matching handler at `index` gets it.

    A handler that wants the same type as the first gets the data as middleware has left it.
    """
    if not index:
        return event
    topic, *decoded = event._readings[index - 1]
    by_reference = event.content_type == REFERENCE
    data = decoded[0] if decoded else event.data if by_reference else copy.deepcopy(event.data)
    return msgspec.structs.replace(event, topic=topic, data=data)
