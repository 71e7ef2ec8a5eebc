"""The options of `publish` and `subscribe`, and their checks."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

from actors.model import Overflow, Value
from actors.plan import Policy
from actors.supervision import Backoff
from eventbus import _validation as checks
from eventbus._codecs import Codec, resolve
from eventbus._errors import raise_problems
from eventbus._event import Event
from eventbus._headers import check_text
from eventbus._validation import suggest

MOST_WORKERS = 10_000
LONGEST_DELAY = 30 * 86_400
"""The most seconds for a retry's delay, and for a ttl."""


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
    reply_to: str | None = None
    relayed: bool = False
    """Whether a worker process has encoded and wrapped the event already."""

    def problems(self) -> list[str]:
        """All that is wrong with them. `publish` asks only once it has met one problem."""
        problems = checks.caught(partial(checks.seconds, self.timeout))
        if self.codec is not None:
            problems += checks.caught(partial(resolve, self.codec))
        if self.ttl is not None:
            problems += checks.number("ttl", self.ttl)
        for field in ("id", "correlation_id", "content_type"):
            if (text := getattr(self, field)) is not None:
                problems += checks.caught(partial(check_text, field, text))
        return problems


NO_OPTIONS = PublishOptions()
"""Most events have none. Passing this very object spares making and checking them."""


@dataclass(frozen=True)
class Retry:
    """Up to `attempts` calls in all, for exceptions that are instances of `on`.

    The waits begin at `delay` seconds and grow by `factor`, plus up to a fifth, to `max_delay`.
    """

    attempts: int = 5
    delay: float = 1
    factor: float = 2
    max_delay: float = 300
    on: type[BaseException] | tuple[type[BaseException], ...] = Exception

    def __post_init__(self) -> None:
        if isinstance(self.on, list):
            object.__setattr__(self, "on", tuple(self.on))
        problems = checks.whole("attempts", self.attempts, 10**9 - 1)
        problems += checks.number("delay", self.delay, 0) + checks.number("factor", self.factor, 1)
        problems += checks.number("max_delay", self.max_delay, 0)
        kinds = self.on if isinstance(self.on, tuple) else (self.on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            problems.append(f"on must be an exception class or a tuple of them, not {self.on!r}.")
        if not problems and self.max_delay > LONGEST_DELAY:
            problems.append(f"max_delay is at most 30 days: {LONGEST_DELAY:,} seconds.")
        raise_problems(problems)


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

    def problems(self) -> list[str]:
        """All that is wrong with them, wherever they are used."""
        problems = checks.whole("workers", self.workers, MOST_WORKERS)
        problems += checks.choice("settle", self.settle, ("auto", "manual"))
        optional: dict[str, Callable[[str, Any], list[str]]] = {
            "group": checks.name,
            "timeout": checks.number,
            "rate": checks.number,
            "prefetch": checks.whole,
            "limit": checks.whole,
            "overflow": lambda f, v: checks.choice(f, v, ("block", "drop_oldest", "dead_letter")),
            "codec": lambda _, codec: checks.caught(lambda: resolve(codec)),
            "retry": lambda f, v: _instance(f, v, Retry, "Retry(attempts=5)"),
            "batch": lambda f, v: _instance(f, v, Batch, "Batch(size=100)"),
        }
        for field, check in optional.items():
            if (value := getattr(self, field)) is not None:
                problems += check(field, value)
        if self.key is not None and not callable(self.key):
            problems.append("key must be a function of the event: key=lambda e: e.data['id'].")
        if self.group is not None and self.persist is False:
            problems.append("A group is dedicated, and persist=False is transient. Give just one.")
        return problems

    def policy(self, *, dedupe: bool, remote: bool, limit: int | None) -> Policy:
        """What the actors need to know."""
        retry, batch = self.retry or Retry(attempts=1), self.batch
        return Policy(
            manual=self.settle == "manual",
            keyed=self.key is not None,
            attempts=retry.attempts,
            backoff=Backoff(float(retry.delay), float(retry.max_delay), float(retry.factor)),
            timeout=self.timeout,
            batch=None if batch is None else batch.size,
            batch_wait=0.0 if batch is None else batch.wait,
            rate=self.rate,
            prefetch=self.prefetch,
            limit=limit,
            dedupe=dedupe,
            remote=remote,
        )


def unknown_options(who: str, given: Iterable[str], unfit: Collection[str] = ()) -> list[str]:
    """A problem for each name that is no option of `subscribe`. The `unfit` are not suggested."""
    names = [field.name for field in fields(SubscribeOptions)]
    fit = [name for name in names if name not in unfit]
    return [f"{who} has no option {n!r}. {suggest(n, fit)}" for n in given if n not in names]


def _instance(field: str, value: object, kind: type, example: str) -> list[str]:
    return [] if isinstance(value, kind) else [f"{field} must be like {example}, not {value!r}."]
