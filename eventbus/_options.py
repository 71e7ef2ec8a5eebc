"""The options of `publish` and `subscribe`, and their checks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from functools import partial
from time import time
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar

from actors.headers import MOST_PRIORITY
from actors.model import NO_PROPERTIES, Overflow, Properties, Value
from actors.plan import BreakerSpec, Policy
from actors.supervision import Backoff
from eventbus import _validation as checks
from eventbus._codecs import Codec, resolve
from eventbus._errors import ConfigError, UnknownOption, raise_problems
from eventbus._event import DeadLetter, Event
from eventbus._headers import check_key, check_text
from eventbus._validation import suggest

MOST_WORKERS = 10_000
MAX_CRASHES = 5
LONGEST_DELAY = 30 * 86_400
"""The most seconds for a retry's delay, and for a ttl."""

Middleware: TypeAlias = Callable[..., Any]
OnDead: TypeAlias = Callable[[DeadLetter], object]
Begin: TypeAlias = Callable[[], object]
"""Gives the context manager of one transaction."""
Data = TypeVar("Data")


class _BatchHandler(Protocol):
    """A batch handler. A second `Callable` in a union would keep mypy from checking lambdas."""

    def __call__(self, batch: list[Any], /) -> object: ...


DataHandler: TypeAlias = Callable[[Data], object] | _BatchHandler
"""A handler that takes the data of a class, or a batch."""


class PublishOptions(Value, frozen=True, gc=False):
    """The keyword arguments of `Bus.publish`, and what the bus's own publishers add to them."""

    persist: bool = True
    headers: Mapping[str, Any] | None = None
    id: str | None = None
    correlation_id: str | None = None
    codec: str | Codec | None = None
    content_type: str | None = None
    mandatory: bool = False
    ttl: float | None = None
    retain: bool = False
    timeout: float | None = None
    priority: int | None = None
    type: str | None = None
    transaction: object = None
    delay: float | timedelta | None = None
    at: datetime | None = None
    replace: bool = False
    key: str | int | None = None
    reply_to: str | None = None
    relayed: bool = False
    """Whether a worker process has encoded and wrapped the event already."""

    def problems(self) -> list[str]:
        """List every problem of these options. `publish` calls this only once it has met one."""
        problems = checks.caught(partial(checks.seconds, self.timeout))
        if self.codec is not None:
            problems += checks.caught(partial(resolve, self.codec))
        if self.ttl is not None:
            problems += checks.number("ttl", self.ttl)
        for field in ("id", "correlation_id", "content_type"):
            if (text := getattr(self, field)) is not None:
                problems += checks.caught(partial(check_text, field, text))
        return problems + checks.caught(self.properties) + checks.caught(partial(self.due, time()))

    @property
    def delayed(self) -> bool:
        """Whether the event takes the route of delayed events, even if its delay is 0."""
        return self.delay is not None or self.at is not None or self.replace

    def due(self, now: float) -> float | None:
        """When the event is to be routed, in seconds since the epoch. Raises `ConfigError`."""
        if not self.delayed:
            return None
        at, aware = self.at, isinstance(self.at, datetime) and self.at.utcoffset() is not None
        wrong = {
            "delay and at both say when. Give just one.": not (at is None or self.delay is None),
            f"at must be a datetime with a time zone, such as datetime.now(UTC), not {at!r}.": (
                at is not None and not aware
            ),
            "A delayed event is routed only when it is due. Leave out mandatory.": self.mandatory,
            "replace=True needs the id= of the events to replace.": self.replace and not self.id,
        }
        raise_problems(problem for problem, found in wrong.items() if found)
        if at is None:
            return now + checks.delay("delay", 0 if self.delay is None else self.delay)
        if at.timestamp() - now > checks.YEAR:
            raise ConfigError(f"at is at most a year ahead, and is {at.isoformat()}.")
        return at.timestamp()

    def properties(self) -> Properties:
        """The priority, the type and the key, checked. Raises `ConfigError`."""
        priority, kind = self.priority, self.type
        if priority is None and kind is None:
            return NO_PROPERTIES if self.key is None else Properties(key=check_key("key", self.key))
        problems = [] if kind is None else checks.caught(partial(check_text, "type", kind))
        whole = isinstance(priority, int) and not isinstance(priority, bool)
        if priority is not None and not (whole and 0 <= priority <= MOST_PRIORITY):
            wanted = f"a whole number from 0 to {MOST_PRIORITY}"
            problems.append(f"priority must be {wanted}, not {priority!r}.")
        raise_problems(problems)
        # An enum's member becomes its value.
        return Properties(
            None if priority is None else int(priority),
            kind and str.__str__(kind),
            key=None if self.key is None else check_key("key", self.key),
        )


NO_OPTIONS = PublishOptions()
"""The default options. `publish` tests for this very object, and then skips their checks."""


class _Default(int):
    """A default number, which `isinstance` can tell from the same value given by the caller."""


@dataclass(frozen=True)
class Retry:
    """Up to `attempts` calls in all, for exceptions that are instances of `on`.

    The waits begin at `delay` seconds and grow by `factor`, plus up to a fifth, to `max_delay`.
    Unless that is given, it is 300 or `delay`, whichever is more.
    """

    attempts: int = 5
    delay: float = 1
    factor: float = 2
    max_delay: float = _Default(300)
    on: type[BaseException] | tuple[type[BaseException], ...] = Exception

    def __post_init__(self) -> None:
        if isinstance(self.on, list):
            object.__setattr__(self, "on", tuple(self.on))
        problems = checks.whole("attempts", self.attempts, 10**9 - 1)
        problems += checks.number("delay", self.delay, 0) + checks.number("factor", self.factor, 1)
        problems += checks.number("max_delay", self.max_delay, 0)
        problems += _exception_classes(self.on)
        if not problems and self._cap > LONGEST_DELAY:
            name = "delay" if isinstance(self.max_delay, _Default) else "max_delay"
            problems.append(f"{name} is at most 30 days: {LONGEST_DELAY:,} seconds.")
        raise_problems(problems)

    @property
    def _cap(self) -> float:
        given = not isinstance(self.max_delay, _Default)
        return float(self.max_delay if given else max(self.max_delay, self.delay))


@dataclass(frozen=True)
class Batch:
    """The handler takes a list of up to `size` events, gathered for at most `wait` seconds."""

    size: int = 100
    wait: float = 0.05

    def __post_init__(self) -> None:
        raise_problems(
            checks.whole("size", self.size, 30_000) + checks.number("wait", self.wait, 0)
        )


@dataclass(frozen=True)
class Breaker:
    """After `failures` calls in a row have raised an instance of `on`, the subscription pauses.

    Every `pause` seconds it then tries one event, at no cost in attempts, until a call succeeds.
    """

    failures: int = 5
    pause: float = 30
    on: type[BaseException] | tuple[type[BaseException], ...] = Exception

    def __post_init__(self) -> None:
        if isinstance(self.on, list):
            object.__setattr__(self, "on", tuple(self.on))
        problems = checks.whole("failures", self.failures) + checks.number("pause", self.pause)
        raise_problems(problems + _exception_classes(self.on))


class SubscribeKeywords(TypedDict, total=False):
    """The keyword arguments of `Bus.subscribe`, for type checkers."""

    group: str | None
    persist: bool | None
    workers: int
    processes: bool
    key: Callable[[Event[Any]], Hashable] | None
    retry: Retry | None
    timeout: float | None
    batch: Batch | None
    rate: float | None
    prefetch: int | None
    settle: Literal["auto", "manual"]
    limit: int | None
    overflow: Overflow | None
    codec: str | Codec | None
    retained: bool
    max_crashes: int | None
    initializer: Callable[[], object] | None
    middleware: Iterable[Middleware]
    inline: bool
    once: bool
    weak: bool
    on_dead: OnDead | None
    breaker: Breaker | None
    transaction: Begin | None
    partitions: int | None


class Includable(ABC):
    """The base of `Router`, so that `Bus` can recognise one without importing its module."""

    @abstractmethod
    def _subscriptions(self) -> Sequence[tuple[Any, Callable[[Any], object], Mapping[str, Any]]]:
        """The address, handler and options of each of the router's subscriptions."""

    @abstractmethod
    def _schedules(self) -> Sequence[Any]:
        """The `ScheduleSpec` of each of the router's schedules."""


@dataclass(frozen=True)
class SubscribeOptions:
    """The keyword arguments of `Bus.subscribe`."""

    group: str | None = None
    persist: bool | None = None
    workers: int = 1
    processes: bool = False
    key: Callable[[Event[Any]], Hashable] | None = None
    retry: Retry | None = None
    timeout: float | None = None
    batch: Batch | None = None
    rate: float | None = None
    prefetch: int | None = None
    settle: Literal["auto", "manual"] = "auto"
    limit: int | None = None
    overflow: Overflow | None = None
    codec: str | Codec | None = None
    retained: bool = True
    max_crashes: int | None = MAX_CRASHES
    initializer: Callable[[], object] | None = None
    middleware: Sequence[Middleware] = ()
    inline: bool = False
    once: bool = False
    weak: bool = False
    on_dead: OnDead | None = None
    breaker: Breaker | None = None
    transaction: Begin | None = None
    partitions: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "middleware", layers_of(self.middleware))

    def given(self) -> list[str]:
        """The names of the options that differ from their defaults."""
        return [one.name for one in fields(self) if getattr(self, one.name) != one.default]

    def problems(self) -> list[str]:
        """List the problems of these options that do not depend on the address or the broker."""
        problems = checks.whole("workers", self.workers, MOST_WORKERS)
        problems += checks.choice("settle", self.settle, ("auto", "manual"))
        optional: dict[str, Callable[[str, Any], list[str]]] = {
            "group": checks.name,
            "timeout": checks.number,
            "rate": checks.number,
            "prefetch": checks.whole,
            "limit": checks.whole,
            "max_crashes": checks.whole,
            "partitions": checks.partitions,
            "overflow": lambda f, v: checks.choice(f, v, ("block", "drop_oldest", "dead_letter")),
            "codec": lambda _, codec: checks.caught(lambda: resolve(codec)),
            "retry": lambda f, v: _instance(f, v, Retry, "Retry(attempts=5)"),
            "batch": lambda f, v: _instance(f, v, Batch, "Batch(size=100)"),
            "breaker": lambda f, v: _instance(f, v, Breaker, "Breaker(failures=5)"),
            "middleware": lambda _, layers: middleware_problems(layers),
        }
        for field, check in optional.items():
            if (value := getattr(self, field)) is not None:
                problems += check(field, value)
        if self.key is not None and not callable(self.key):
            problems.append("key must be a function of the event: key=lambda e: e.data['id'].")
        if self.initializer is not None and not callable(self.initializer):
            problems.append("initializer must be a function with no arguments: initializer=set_up.")
        elif self.initializer is not None and not self.processes:
            problems.append("initializer is for worker processes. Add processes=True, or call it.")
        if self.group is not None and self.persist is False:
            problems.append("A group is dedicated, and persist=False is transient. Give just one.")
        if self.transaction is not None and not callable(self.transaction):
            problems.append(
                "transaction must be a function that begins one, such as Session.begin or "
                f"engine.begin, not a {type(self.transaction).__name__}. Do not call it yourself."
            )
        if self.transaction is not None and self.settle == "manual":
            problems.append("With transaction=, the commit acks. Leave out settle='manual'.")
        if self.once and self.retry is not None:
            problems.append("once=True makes one call, so there can be no retry. Give just one.")
        if self.weak and self.processes:
            problems.append("A worker process has its own copy of a handler. Leave out weak=True.")
        if self.inline:
            problems += [
                f"An inline subscription has no queue and no pool. Leave out {name}."
                for name in self.given()
                if name not in INLINE_OPTIONS
            ]
        return problems

    def policy(
        self, *, dedupe: bool, remote: bool, limit: int | None, partitioned: bool = False
    ) -> Policy:
        """Build the `Policy`: the part of these options that the actors need."""
        retry, batch, breaker = self.retry or Retry(attempts=1), self.batch, None
        if (given := self.breaker) is not None:
            breaker = BreakerSpec(given.failures, given.pause, issubclass(TimeoutError, given.on))
        return Policy(
            manual=self.settle == "manual",
            keyed=self.key is not None or partitioned,
            partitioned=partitioned,
            doubly_keyed=self.key is not None and partitioned,
            attempts=retry.attempts,
            backoff=Backoff(float(retry.delay), retry._cap, float(retry.factor)),
            timeout=self.timeout,
            batch=None if batch is None else batch.size,
            batch_wait=0.0 if batch is None else batch.wait,
            rate=self.rate,
            prefetch=self.prefetch,
            limit=limit,
            dedupe=dedupe,
            remote=remote,
            max_crashes=self.max_crashes,
            crash_log_required=self.max_crashes not in (None, MAX_CRASHES),
            on_dead=self.on_dead is not None,
            breaker=breaker,
        )


INLINE_OPTIONS = ("inline", "middleware", "once", "weak")
SUBSCRIBE_OPTIONS = tuple(field.name for field in fields(SubscribeOptions))
PUBLISH_OPTIONS = PublishOptions.__struct_fields__[:-2]  # Less `reply_to` and `relayed`.


def unknown_options(
    who: str,
    given: Iterable[str],
    unfit: Collection[str] = (),
    known: Collection[str] = SUBSCRIBE_OPTIONS,
) -> list[str]:
    """A problem for each name that is not `known`. The `unfit` are not suggested."""
    fit = [name for name in known if name not in unfit]
    return [f"{who} has no option {n!r}. {suggest(n, fit)}" for n in given if n not in known]


def unknown_keywords(who: str, given: Iterable[str], known: Collection[str]) -> UnknownOption:
    """The error for keyword arguments that a call does not have."""
    return UnknownOption(*unknown_options(who, given, known=known))


def layers_of(middleware: Any) -> tuple[Middleware, ...]:
    """The `middleware` argument as a tuple. It may be given as a single function."""
    return tuple(middleware) if hasattr(middleware, "__iter__") else (middleware,)


def middleware_problems(layers: Iterable[object]) -> list[str]:
    """The problems of a `middleware` argument."""
    wanted = "middleware must be a list of functions of (event, call_next)."
    return [] if all(map(callable, layers)) else [wanted]


def _exception_classes(on: object) -> list[str]:
    kinds = on if isinstance(on, tuple) else (on,)
    if all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        return []
    return [f"on must be an exception class or a tuple of them, not {on!r}."]


def _instance(field: str, value: object, kind: type, example: str) -> list[str]:
    return [] if isinstance(value, kind) else [f"{field} must be like {example}, not {value!r}."]
