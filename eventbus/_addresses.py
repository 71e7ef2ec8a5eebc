"""The addresses other than text: `Queue`, `Group`, `Exchange`, and the classes with a `@topic`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar
from uuid import UUID

from eventbus import _validation as checks
from eventbus._errors import ConfigError, raise_problems
from eventbus._headers import check_key, freeze
from eventbus._topics import parse_pattern, parse_topic

GLOBAL_DLQ = "!!GLOBAL_DLQ"
EXCHANGE_TYPES = ("direct", "fanout", "topic", "headers")
_TOPIC = "__eventbus_topic__"
KEY_FIELD = "__eventbus_key__"

Class = TypeVar("Class", bound=type)


def topic(name: str, key: str | None = None) -> Callable[[Class], Class]:
    """Give a class its topic, so that it stands for that address. Subclasses do not inherit it.

    `key` names the field whose value is each event's key.
    """
    if isinstance(name, type):
        raise ConfigError("@topic needs a name: write @topic('orders.created').")
    parse_topic(name)
    if key is not None and not isinstance(key, str):
        raise ConfigError(f"@topic's key is the name of a field, as in key='id', not {key!r}.")

    def decorate(kind: Class) -> Class:
        if not isinstance(kind, type) or issubclass(kind, str):
            raise ConfigError(
                f"@topic is for the class of an event's data, such as a dataclass, not {kind!r}."
            )
        if (own := vars(kind).get(_TOPIC, name)) != name:
            raise ConfigError(f"{kind.__name__} has the topic {own!r} already. Give it just one.")
        if key is not None:
            _check_field(kind, key)
            setattr(kind, KEY_FIELD, key)
        setattr(kind, _TOPIC, str.__str__(name))
        return kind

    return decorate


def topic_of(kind: type) -> str:
    """The topic of a class. Raises `ConfigError` if it has none of its own."""
    if (name := vars(kind).get(_TOPIC)) is None:
        why = ", and a subclass does not inherit one" * hasattr(kind, _TOPIC)
        raise ConfigError(
            f"The class {kind.__name__} has no topic{why}. Decorate it with @topic('its.name')."
        )
    return str(name)


def key_of(address: object, data: object) -> str | None:
    """The event's key, from the field that its `@topic` names, if any.

    The arguments are those of `publish`.
    """
    data = address if data is None else data
    kind = address if isinstance(address, type) else type(data)
    if data is kind or (field := vars(kind).get(KEY_FIELD)) is None:
        return None
    try:
        value = data.get(field) if isinstance(data, Mapping) else getattr(data, field)
    except AttributeError:
        raise ConfigError(f"This {kind.__name__} has no {field!r}, which is its key.") from None
    value = value.value if isinstance(value, Enum) else value
    value = str(value) if isinstance(value, UUID) else value
    return None if value is None else check_key(f"The key {kind.__name__}.{field}", value)


def _check_field(kind: type, field: str) -> None:
    try:
        fields = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    except NameError:  # From Python 3.14 on, reading them evaluates forward references.
        return
    if fields and field not in fields and not hasattr(kind, field):
        raise ConfigError(
            f"{kind.__name__} has no field {field!r} to be its key. {checks.suggest(field, fields)}"
        )


def addressed(address: object, data: object) -> tuple[object, object]:
    """The address and the data to send, where a class or an instance may stand for its topic."""
    if isinstance(address, type):
        name = topic_of(address)
        if data is None:
            raise ConfigError(f"{address.__name__} is a class. Give an instance of it.")
        return name, data
    if not hasattr(kind := type(address), _TOPIC):
        return address, data
    if data is not None:
        raise ConfigError(
            f"An instance of {kind.__name__} is both address and data. Give it alone, and any "
            "options by name."
        )
    return topic_of(kind), address


def without_classes(address: object) -> tuple[object, dict[str, type]]:
    """Replace an address's classes by their topics. Also returns the class of each topic."""
    if isinstance(address, Group):
        return address, dict(address._classes)
    several = isinstance(address, list | tuple)
    given = list(address) if isinstance(address, list | tuple) else [address]
    classes: dict[str, type] = {}
    for kind in given:
        if isinstance(kind, type) and classes.setdefault(topic_of(kind), kind) is not kind:
            raise ConfigError(
                f"{classes[topic_of(kind)].__name__} and {kind.__name__} have one topic, and an "
                "event is decoded to one class. Subscribe to each by itself."
            )
    if not classes:
        return address, classes
    texts = tuple(topic_of(one) if isinstance(one, type) else one for one in given)
    return texts if several else texts[0], classes


@dataclass(frozen=True)
class Queue:
    """A durable point-to-point queue. Past a limit, its oldest events become dead letters.

    With `declare=False` it is somebody else's, and is used as its owner declared it.
    """

    name: str
    limit: int | None = None
    max_bytes: int | None = None
    declare: bool = True
    arguments: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        problems = checks.name("A Queue's name", self.name) + _limit_problems(self)
        if not self.declare and (self.limit or self.max_bytes or self.arguments):
            problems.append(
                f"Queue {self.name!r} has declare=False, so its owner sets its limits and "
                "arguments. Leave them out."
            )
        problems += _table_problems("arguments", self.arguments)
        raise_problems(problems)
        object.__setattr__(self, "arguments", freeze(self.arguments) or None)


@dataclass(frozen=True)
class Group:
    """What `group=name` makes: a durable queue that collects the events that match."""

    name: str
    pattern: str | Sequence[str]
    limit: int | None = None
    max_bytes: int | None = None
    partitions: int | None = None

    _classes: ClassVar[Mapping[str, type]] = {}
    """The class of each topic, set on a Group that was given classes as patterns."""

    if TYPE_CHECKING:  # The constructor also takes classes, and keeps only their topics.

        def __init__(
            self,
            name: str,
            pattern: str | type | Sequence[str | type],
            limit: int | None = None,
            max_bytes: int | None = None,
            partitions: int | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        given, classes = without_classes(self.pattern)
        object.__setattr__(self, "pattern", tuple(given) if isinstance(given, list) else given)
        if classes:
            object.__setattr__(self, "_classes", classes)
        problems = checks.name("A Group's name", self.name) + _limit_problems(self)
        if self.partitions is not None:
            problems += checks.partitions("partitions", self.partitions)
        patterns = self.pattern if isinstance(self.pattern, tuple) else (self.pattern,)
        raise_problems(problems + pattern_problems(patterns or ("",)))


@dataclass(frozen=True)
class Exchange:
    """An AMQP exchange. `key` routes or binds; `match` binds to a headers exchange.

    `type` is "direct", "fanout", "topic" or "headers". With a plugin's type, such as "x-random",
    the exchange must exist, and `match` gives the arguments of the binding.
    """

    name: str
    type: str
    key: str = ""
    match: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        problems = checks.name("An Exchange's name", self.name)
        plugin = isinstance(self.type, str) and self.type.startswith("x-")
        problems += [] if plugin else checks.choice("type", self.type, EXCHANGE_TYPES)
        key = self.key
        if not isinstance(key, str) or not key.isprintable() or len(key.encode()) > 255:
            problems.append(f"key must be printable text of at most 255 bytes, and is {key!r}.")
        if self.match is not None and self.type != "headers" and not plugin:
            problems.append(f"match needs a headers exchange. On a {self.type} exchange, use key.")
        raise_problems(problems + _table_problems("match", self.match))
        match = freeze(self.match)
        raise_problems(checks.choice("x-match", match.get("x-match", "all"), ("all", "any")))
        object.__setattr__(self, "match", match or None)


UntypedAddress: TypeAlias = str | Sequence[str | type] | Queue | Group | Exchange
"""An address to subscribe to that does not tell a type checker the class of its data."""
SubscribeAddress: TypeAlias = UntypedAddress | type


def pattern_problems(patterns: Sequence[object]) -> list[str]:
    """The problems of these patterns. One with a slash is skipped: it may name a connector."""
    plain = (one for one in patterns if not isinstance(one, str) or "/" not in one)
    return [problem for one in plain for problem in checks.caught(partial(parse_pattern, one))]


def _table_problems(field: str, table: object) -> list[str]:
    if table is None or isinstance(table, Mapping):
        return []
    return [f"{field} must be a mapping such as {{'name': 'value'}}, not {type(table).__name__}."]


def _limit_problems(address: Queue | Group) -> list[str]:
    limits = {"limit": address.limit, "max_bytes": address.max_bytes}
    return [p for field, n in limits.items() if n is not None for p in checks.whole(field, n)]
