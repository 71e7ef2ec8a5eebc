"""`Router`: subscriptions that a module describes, and that a bus includes later."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from datetime import timedelta, tzinfo
from typing import Any, Literal, NamedTuple, TypeVar, Unpack, cast, overload

from eventbus._addresses import (
    GLOBAL_DLQ,
    SubscribeAddress,
    UntypedAddress,
    pattern_problems,
    without_classes,
)
from eventbus._errors import ConfigError, raise_problems
from eventbus._event import Event
from eventbus._executors.group import GroupHandler, Member
from eventbus._executors.middleware import Function
from eventbus._options import (
    INLINE_OPTIONS,
    Data,
    DataHandler,
    Includable,
    SubscribeKeywords,
    SubscribeOptions,
    layers_of,
    unknown_options,
)
from eventbus._recurrence import ScheduleSpec

log = logging.getLogger("eventbus")

Handler = TypeVar("Handler", bound=Callable[..., object])


class _Arguments(NamedTuple):
    """The arguments for one call of `Bus.subscribe`."""

    address: Any
    handler: Function
    options: dict[str, Any]


class Router(Includable):
    """Collects handlers with no bus at hand. Its options are defaults for those of `subscribe`.

    With a `group` it is one subscription, with one queue and one pool. Each event then goes to the
    handlers that match it in turn, and fails if one does.
    """

    def __init__(self, **options: Unpack[SubscribeKeywords]) -> None:
        self._options = _checked("Router", dict(options))
        self._parts: list[_Arguments | Router] = []
        self._specs: list[ScheduleSpec] = []
        self._in_use = False

    def on(
        self, address: SubscribeAddress, **options: Unpack[SubscribeKeywords]
    ) -> Callable[[Handler], Handler]:
        """Subscribe the decorated function, and return it unchanged. See `subscribe`."""
        if callable(address) and not isinstance(address, type):
            raise ConfigError("@router.on needs an address: write @router.on('orders.#').")
        checked = _checked("@router.on", dict(options))

        def decorate(handler: Handler) -> Handler:
            self.subscribe(cast(Any, address), handler, **checked)
            return handler

        return decorate

    @overload
    def subscribe(
        self,
        address: type[Data],
        handler: Callable[[Event[Data]], object],
        **options: Unpack[SubscribeKeywords],
    ) -> None: ...

    @overload
    def subscribe(
        self, address: type[Data], handler: DataHandler[Data], **options: Unpack[SubscribeKeywords]
    ) -> None: ...

    @overload
    def subscribe(
        self,
        address: UntypedAddress,
        handler: Callable[[Any], object],
        **options: Unpack[SubscribeKeywords],
    ) -> None: ...

    def subscribe(
        self, address: SubscribeAddress, handler: Function, **options: Unpack[SubscribeKeywords]
    ) -> None:
        """Have each bus that includes this router subscribe the handler."""
        entry = _Arguments(address, handler, _checked("subscribe", dict(options)))
        raise_problems(
            pattern_problems([text for text in _texts(address) if isinstance(text, str)])
        )
        if not callable(handler):
            raise ConfigError(f"The handler must be a function of the event, and is {handler!r}.")
        if self._group is not None:
            raise_problems(_member_problems(self._group, entry))
        self._add(entry)

    def schedule(
        self,
        address: object,
        data: object = None,
        *,
        name: str,
        cron: str | None = None,
        every: float | timedelta | None = None,
        tz: str | tzinfo = "UTC",
        missed: Literal["latest", "skip", "all"] = "latest",
    ) -> None:
        """Have each bus that includes this router make this schedule. See `Bus.schedule`."""
        self._specs.append(ScheduleSpec.of(address, data, name, cron, every, tz, missed))
        self._warn_if_in_use(name)

    def include(self, router: Router) -> None:
        """Add another router's handlers, with this one's options as their defaults.

        They join this router's group, unless the other has one of its own.
        """
        if not isinstance(router, Router):
            raise ConfigError(f"include takes a Router, not {router!r}.")
        if self in router._routers():
            raise ConfigError("These routers would include each other. Remove one include.")
        self._add(router)

    def __repr__(self) -> str:
        return f"<Router{f' {self._group!r}' if self._group else ''}>"

    @property
    def _group(self) -> str | None:
        return self._options.get("group")

    def _add(self, part: _Arguments | Router) -> None:
        self._warn_if_in_use(part if isinstance(part, Router) else part.handler)
        self._parts.append(part)

    def _warn_if_in_use(self, added: object) -> None:
        if self._in_use:
            log.warning(
                "%r is added to a router that a bus has included already, and will not get the "
                "events of that bus. Add it before bus.include.",
                added,
            )

    def _schedules(self) -> list[ScheduleSpec]:
        return [spec for router in dict.fromkeys(self._routers()) for spec in router._specs]

    def _routers(self) -> Iterator[Router]:
        yield self
        for part in self._parts:
            if isinstance(part, Router):
                yield from part._routers()

    def _subscriptions(self) -> list[_Arguments]:
        """The router's subscriptions, in the order of adding. Raises `ConfigError`."""
        self._in_use, group = True, self._group
        inner = [
            r for e in self._parts for r in (e._subscriptions() if isinstance(e, Router) else [e])
        ]
        if group is None:
            return [self._with_defaults(entry) for entry in inner]
        apart = [entry for entry in inner if isinstance(entry.handler, GroupHandler)]
        joined = [entry for entry in inner if not isinstance(entry.handler, GroupHandler)]
        raise_problems(problem for entry in joined for problem in _member_problems(group, entry))
        members = [Member(*entry[:2], entry.options.get("middleware", ())) for entry in joined]
        addresses = [text for entry in joined for text in _texts(entry.address)]
        own = [_Arguments(addresses, GroupHandler(members), dict(self._options))] if members else []
        return own + [self._with_defaults(entry) for entry in apart]

    def _with_defaults(self, entry: _Arguments) -> _Arguments:
        options = self._options | entry.options
        if options.get("inline"):  # The defaults about queues and pools are for the others.
            options = {
                n: v for n, v in options.items() if n in INLINE_OPTIONS or n in entry.options
            }
        layers = (*self._options.get("middleware", ()), *entry.options.get("middleware", ()))
        return entry._replace(options=options | {"middleware": layers})


def _checked(who: str, options: dict[str, Any]) -> dict[str, Any]:
    """Check a router's options, and make `middleware` a tuple. Raises `ConfigError`."""
    raise_problems(unknown_options(who, options))
    if "middleware" in options:
        options["middleware"] = layers_of(options["middleware"])
    # Check each option alone: whether they conflict is known only once all defaults are merged.
    alone = {name: value for name, value in options.items() if name != "initializer"}
    raise_problems(p for name in alone for p in SubscribeOptions(**{name: alone[name]}).problems())
    return options


def _texts(address: object) -> list[Any]:
    texts, _ = without_classes(address)
    return list(texts) if isinstance(texts, list | tuple) else [texts]


def _member_problems(group: str, entry: _Arguments) -> list[str]:
    """The problems that keep a handler from joining a router's group."""
    problems = [
        f"The handlers of the group {group!r} share one subscription, and take no options but "
        f"middleware. For {name}=, use another Router, or give it to this one."
        for name in entry.options
        if name != "middleware"
    ]
    texts = _texts(entry.address)
    if not texts or not all(isinstance(text, str) and text != GLOBAL_DLQ for text in texts):
        problems.append(
            f"The handlers of the group {group!r} share its queue, so their addresses must be "
            f"patterns or classes with a @topic. Put {entry.address!r} on a router with no group."
        )
    return problems
