"""Turns deliveries into events, decoded to the type that the handler's annotation asks for."""

from __future__ import annotations

import builtins
import functools
import inspect
import re
import sys
import types
import typing
from collections import ChainMap, abc
from collections.abc import Callable
from time import monotonic
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

import msgspec

from actors.model import EMPTY, NOWHERE, DeadLetterCause, Delivery, Message
from eventbus._codecs import BYTES, Format, Reader
from eventbus._errors import ConfigError
from eventbus._event import Event, Settler
from eventbus._topics import matches, spelled

_CACHED = 4096
_PLAIN = frozenset(("", "identity", "binary", "utf-8", "utf8", "ascii", "us-ascii", "7bit", "8bit"))


class Pattern(NamedTuple):
    """A subscription's pattern, and how it was spelled."""

    dotted: str
    slash: bool


class Decoding(NamedTuple):
    """How a subscription reads its events."""

    patterns: tuple[Pattern, ...] = ()
    """An event that matches none is a dead letter. With none, any topic will do."""
    forced: Format | None = None
    known: tuple[Format, ...] = ()
    assumed: Format | None = None
    """For events with no content type, on a protocol that cannot carry one."""
    data_type: object | None = None
    lenient: bool = False
    """For dead letters: what cannot be decoded is given as bytes."""
    queues: frozenset[str] = frozenset()
    """The queues that it reads. What is sent straight to one has that name for its topic."""


class EventDecoder:
    """Makes the events of one subscription from its deliveries. Thread-safe."""

    def __init__(self, decoding: Decoding) -> None:
        self.decoding = decoding
        forced, known, data_type = decoding.forced, decoding.known, decoding.data_type
        self._reader = Reader(forced, known, data_type)
        self._bare = Reader(forced or decoding.assumed, known, data_type)
        self._raw = forced is not None and forced.content_type == BYTES
        self._topics: dict[str, str] = {}
        self._decoders: dict[str | None, Callable[[Any], Any]] = {}
        """For the content types that never are an envelope."""
        self._untyped = self._bare.decoder(None)

    def event(
        self, serial: int, delivery: Delivery, by: Settler | None
    ) -> Event[Any] | DeadLetterCause | None:
        """The event, or why there is none. None if its ttl has run out."""
        message = delivery.message
        if message.headers is EMPTY and message.expires is None and not message.content_encoding:
            topic = self._topics.get(message.topic)
            decode = self._decoders.get(message.content_type)
            if topic is not None and decode is not None:
                try:
                    return Event(topic, decode(message.body), delivery, serial, by)
                except Exception as error:
                    return self._undecodable(topic, delivery, serial, by, error)
        return self._any_event(serial, delivery, by)

    def detached(self, message: Message, *, has_topic: bool = False) -> Event[Any]:
        """The event in a message that is not being delivered. The decoding must be `lenient`.

        Unless it surely `has_topic`, what stands there may be a queue's name or an exchange's key.
        """
        event = self.event(0, Delivery(NOWHERE, 0, message._replace(expires=None)), None)
        assert isinstance(event, Event)
        if has_topic:
            return msgspec.structs.replace(event, topic=spelled(message.topic, slash=False))
        return event

    def opened(self, message: Message) -> Message:
        """The message inside, if this one is an envelope. Any exception means undecodable."""
        reader = self._reader if message.content_type else self._bare
        wrapped = reader.wraps(message.content_type, message.body)
        return reader.unwrap(message) if wrapped else message

    def _any_event(
        self, serial: int, delivery: Delivery, by: Settler | None
    ) -> Event[Any] | DeadLetterCause | None:
        message = delivery.message
        if message.expires is not None and message.expires < monotonic():
            return None
        topic = self._topics.get(message.topic) or self._shown_topic(message.topic)
        if topic is None:
            return DeadLetterCause(
                "unmatched", f"{message.topic!r} matches none of the group's patterns."
            )
        try:
            if not self._raw and (claim := _compression(message)):
                raise ValueError(
                    f"The body claims to be compressed ({claim}), and is not inflated."
                )
            decode = self._decoders.get(message.content_type)
            if decode is None:
                opened = self.opened(message)
                decode = self._decoder(opened.content_type, remember=opened is message)
                if opened is not message:
                    delivery, message = delivery._replace(message=opened), opened
            return Event(topic, decode(message.body), delivery, serial, by)
        except Exception as error:
            return self._undecodable(topic, delivery, serial, by, error)

    def _undecodable(
        self, topic: str, delivery: Delivery, serial: int, by: Settler | None, error: Exception
    ) -> Event[Any] | DeadLetterCause:
        if self.decoding.lenient:
            return Event(topic, delivery.message.body, delivery, serial, by)
        name = type(error).__name__
        return DeadLetterCause("undecodable", f"{name}: {error}", name)

    def _decoder(self, content_type: str | None, *, remember: bool) -> Callable[[Any], Any]:
        if not content_type or not content_type.strip():
            return self._untyped
        decode = self._reader.decoder(content_type)
        if remember and len(self._decoders) < _CACHED:
            self._decoders[content_type] = decode
        return decode

    def _shown_topic(self, dotted: str) -> str | None:
        patterns = self.decoding.patterns or (Pattern("#", slash=False),)
        pattern = next((p for p in patterns if matches(p.dotted, dotted)), None)
        if pattern is None:
            return None
        if len(self._topics) >= _CACHED:
            self._topics.clear()
        # A queue's name or an exchange's key is shown as it is, unlike a topic sent on to a queue.
        queues = self.decoding.queues
        as_is = "/" in dotted and (dotted in queues if queues else not self.decoding.patterns)
        topic = self._topics[dotted] = dotted if as_is else spelled(dotted, pattern.slash)
        return topic


def _compression(message: Message) -> str | None:
    encoding = message.content_encoding
    if encoding is not None and encoding.lower() not in _PLAIN:
        return repr(encoding[:40])
    claim = None if message.headers is EMPTY else message.headers.get("compression")
    # This is how kombu says so.
    return repr(claim[:40]) if isinstance(claim, str) and claim.startswith("application/") else None


_UNIONS = (typing.Union, types.UnionType)
_TYPED_EVENT = re.compile(r"\bEvent\s*\[")


def data_type(handler: abc.Callable[..., object], *, batch: bool) -> object | None:
    """The `T` of `Event[T]`, or of `list[Event[T]]` for a batch. None means plain data."""
    annotation = _annotation(handler)
    if annotation is None:
        return None
    function = _function(handler)
    name = getattr(function, "__qualname__", type(handler).__name__)
    try:
        hint = _bare(_resolved(annotation, function))
    except Exception as error:
        if not _TYPED_EVENT.search(str(annotation)):
            return None
        raise ConfigError(
            f"The handler {name} takes {annotation}, which cannot be resolved: {error}. Events "
            "are decoded to that type, so define it at module level before subscribing, and "
            "import it outside `if TYPE_CHECKING:`."
        ) from None
    origin, members = get_origin(hint), get_args(hint)
    several = isinstance(origin, type) and issubclass(list, origin) and bool(members)
    event = _bare(members[0]) if several else hint
    if get_origin(event) is not Event:
        return None
    if several != batch:
        fix = "Annotate it as list[Event[...]]" if batch else "Give batch=Batch(...)"
        given = "a list of events" if batch else "one event"
        raise ConfigError(f"The handler {name} takes {annotation}, but is given {given}. {fix}.")
    (wanted,) = get_args(event)
    return None if wanted is Any or isinstance(wanted, TypeVar) else wanted


def _annotation(handler: abc.Callable[..., object]) -> object | None:
    try:
        first = next(iter(inspect.signature(handler).parameters.values()), None)
    except (TypeError, ValueError):  # Many built-ins have no signature.
        return None
    return None if first is None or first.annotation is first.empty else first.annotation


def _function(handler: Any) -> Any:
    """The function in whose source the annotation stands."""
    handler = inspect.unwrap(handler)
    if isinstance(handler, functools.partial):
        return _function(handler.func)
    if isinstance(handler, types.MethodType):
        return _function(handler.__func__)
    if isinstance(handler, types.FunctionType):
        return handler
    call = inspect.getattr_static(
        *((handler, "__init__") if isinstance(handler, type) else (type(handler), "__call__"))
    )
    return _function(call) if isinstance(call, types.FunctionType) else handler


def _resolved(annotation: object, function: Any) -> object:
    module = getattr(function, "__globals__", {})
    names = ChainMap(*_enclosing(function, module), module, vars(builtins), _usual_names())
    holder = types.SimpleNamespace(__annotations__={"event": annotation})
    return typing.get_type_hints(holder, {}, names, include_extras=True)["event"]


def _enclosing(function: Any, module: dict[str, Any]) -> list[dict[str, Any]]:
    """The scopes around a function, as far as they still exist."""
    if not isinstance(function, types.FunctionType):
        return []
    scopes = [{kind.__name__: kind for kind in getattr(function, "__type_params__", ())}]
    path = function.__code__.co_qualname
    owner = module.get(path.partition(".")[0])
    if isinstance(owner, type):
        scopes.append({k: v for k, v in vars(owner).items() if isinstance(v, type)})
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            scopes[0][name] = cell.cell_contents
        except ValueError:  # It is not assigned yet.
            pass
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is module and path.startswith(f"{frame.f_code.co_qualname}."):
            scopes.append(dict(frame.f_locals))
        frame = frame.f_back
    return scopes


@functools.cache
def _usual_names() -> dict[str, Any]:
    """What programs import under TYPE_CHECKING, and can mean only one thing."""
    collections = (abc.Sequence, abc.Iterable, abc.Collection, abc.Mapping)
    names: dict[str, Any] = {kind.__name__: kind for kind in collections}
    return names | {"Event": Event, "Any": Any, "eventbus": sys.modules["eventbus"]}


def _bare(hint: Any) -> Any:
    """Without what does not change the meaning: an alias, `Annotated`, `| None`."""
    if type(hint).__name__ == "TypeAliasType":
        return _bare(hint.__value__)
    members = [member for member in get_args(hint) if member is not types.NoneType]
    if get_origin(hint) is Annotated or (get_origin(hint) in _UNIONS and len(members) == 1):
        return _bare(members[0])
    return hint
