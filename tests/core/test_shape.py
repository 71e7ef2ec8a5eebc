"""The rules that make the actors a design: frozen messages, one mailbox, no user code on them."""

import ast
import collections
import dataclasses
import enum
import importlib
import threading
import types
import typing
from contextvars import Context
from typing import Any, NamedTuple

import msgspec
import pykka
import pyrsistent
import pyrsistent.typing
import pytest
from opentelemetry.sdk.trace import TracerProvider
from pykka.messages import _ActorStop

from actors import messages, tracer
from actors.model import Outgoing
from actors.plan import Plan
from actors.promise import Promise
from actors.supervision import Ref, _actor
from actors.supervision._mailbox import Mailbox
from actors.supervision._pykka import Envelope
from eventbus import Group, Retry, Telemetry
from eventbus._event import Event
from tests.core.helpers import LONG, ROOT, end
from tests.core.helpers import actors as running
from tests.support import wait_until

ATOMS = (type(None), bool, int, float, str, bytes, enum.Enum, Ref, Promise, BaseException, Context)
"""A promise is how a caller waits, and an exception is the reason why something has stopped. A
context cannot change unless it is entered, and of one in a message only copies are."""
CONTAINERS = (tuple, frozenset, pyrsistent.PMap, pyrsistent.PVector)
TYPED_CONTAINERS = (pyrsistent.typing.PMap, pyrsistent.typing.PVector)
APPLICATIONS = {"Message.body", "Message.headers", "Delivery.key", "QueueSpec.arguments"}
APPLICATIONS |= {"Binding.match"}
"""These hold the application's own values. The walk of real messages below looks inside them."""
EXEMPT = {
    "Child.make",  # In `_Add`. The public `Supervisor.add` takes a callable that makes the actor.
    "Run.messages",  # Other messages, each of which is checked as its own type.
}
SOURCES = [*(ROOT / "actors").rglob("*.py"), *(ROOT / "eventbus").rglob("*.py")]


def is_record(kind):
    if issubclass(kind, msgspec.Struct):
        return kind.__struct_config__.frozen
    return issubclass(kind, pyrsistent.PClass) or (issubclass(kind, tuple) and kind is not tuple)


def mutable_members(hint, path, seen):
    """The places within a type at which a value could change."""
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if hint is Ellipsis or origin is typing.Literal or path in APPLICATIONS | EXEMPT:
        return []
    if origin in (typing.Union, types.UnionType, *CONTAINERS, *TYPED_CONTAINERS):
        return [place for member in members for place in mutable_members(member, path, seen)]
    kind = origin or hint
    if isinstance(kind, type) and issubclass(kind, ATOMS):
        return []
    if not (isinstance(kind, type) and is_record(kind)):
        return [f"{path}: {hint}"]
    if kind in seen:
        return []
    seen.add(kind)
    return [
        place
        for name, member in typing.get_type_hints(kind).items()
        for place in mutable_members(member, f"{kind.__name__}.{name}", seen)
    ]


def mutable_values(value):
    """The objects within a value that could change."""
    if isinstance(value, ATOMS):
        return []
    if isinstance(value, pyrsistent.PMap):
        members = [*value.keys(), *value.values()]
    elif isinstance(value, CONTAINERS):
        members = value
    elif isinstance(value, pyrsistent.PClass):
        members = [getattr(value, name) for name in value._pclass_fields]
    elif isinstance(value, msgspec.Struct) and is_record(type(value)):
        members = msgspec.structs.astuple(value)
    else:
        return [value]
    return [found for member in members for found in mutable_values(member)]


def classes_of(module):
    defined = [one for one in vars(module).values() if isinstance(one, type)]
    return [kind for kind in defined if kind.__module__ == module.__name__]


def classes_sent(file):
    """Our own classes that a file builds right in a call that sends a message or sets a timer."""
    module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.Call(
                func=ast.Attribute(attr="tell" | "put" | "after" | "every"),
                args=[*_, ast.Call(func=ast.Name(id=name))],
            ):
                kind = getattr(importlib.import_module(module), name, None)
                if isinstance(kind, type) and kind.__module__.startswith(("actors", "eventbus")):
                    yield kind


MESSAGES = {
    *classes_of(messages),
    Outgoing,
    *filter(is_record, classes_of(tracer) + classes_of(_actor)),
    *(kind for file in SOURCES for kind in classes_sent(file)),
}


@pytest.mark.parametrize(
    "kind", sorted([*MESSAGES, Plan], key=repr), ids=lambda kind: kind.__name__
)
def test_a_message_or_the_plan_has_no_mutable_member(kind):
    assert mutable_members(kind, kind.__name__, set()) == []


def test_the_messages_that_an_actor_keeps_to_itself_are_found():
    names = {kind.__name__ for kind in MESSAGES}
    assert names >= {"_Acquired", "_Measured", "_DelayOver", "_WorkDue", "_Add", "_NoThread"}


@dataclasses.dataclass
class Counter:
    count: int


class Thawed(msgspec.Struct):
    count: int


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (list[int], [1]),
        (tuple[dict[str, int], ...], ({},)),
        (typing.Callable[[], None], print),
        (Counter | None, Counter(1)),
        (Thawed, Thawed(1)),
        (Any, Mailbox()),
    ],
)
def test_both_walks_find_a_mutable_member(hint, value):
    inner = NamedTuple("Inner", [("member", hint)])  # noqa: UP014 (the annotation varies)
    outer = NamedTuple("Outer", [("inner", inner)])  # noqa: UP014
    assert mutable_members(outer, "", set())
    assert mutable_values(outer(inner(value)))


def test_what_a_busy_bus_really_sends_is_frozen(make_bus, mqtt_url, tmp_path, monkeypatch):
    sent, take = [], Mailbox.take

    def recording(mailbox):
        sent.extend(items := take(mailbox))
        return items

    def handle(event):
        bus.publish("copy", event.data, headers={"seen": [1, {"a": 2}]})
        assert event.data != "retried" or event.attempt > 1
        if event.data == "rejected":
            event.reject("no")

    monkeypatch.setattr(Mailbox, "take", recording)
    telemetry = Telemetry(tracer_provider=TracerProvider())
    bus = make_bus(mqtt_url, store=tmp_path / "store", telemetry=telemetry, max_pending=5)
    bus.subscribe("t", handle, group="g", key=lambda event: event.data, retry=Retry(2, 0.01))
    bus.subscribe("ask", lambda event: 1, timeout=LONG)
    bus.declare(Group("copies", "copy"))
    bus.start()
    bus.wait_ready(LONG)
    for data in ("retried", "rejected", *range(50)):
        bus.publish("t", data)
    assert bus.request("ask") == 1
    bus.wait_idle(LONG)
    end("SubscriptionActor")
    wait_until(lambda: messages.Recovered in map(type, sent.copy()), LONG)
    plan = running("BusSupervisor")[-1]._actor_weakref()._plan
    bus.stop()

    sent = [item.message if type(item) is Envelope else item for item in sent]
    sent = [message for message in sent if not isinstance(message, _ActorStop)]
    assert mutable_values((plan, *sent)) == []
    kinds = {type(message) for message in sent}
    usual = {Outgoing, messages.Succeeded, messages.Write, messages.Work, messages.Recovered}
    assert len(kinds) > 30 and kinds >= usual and plan.subscriptions and plan.services


def test_every_actor_has_one_mailbox_which_is_its_pykka_inbox(make_bus, mqtt_url, tmp_path):
    before = set(pykka.ActorRegistry.get_all())
    telemetry = Telemetry(tracer_provider=TracerProvider())
    bus = make_bus(mqtt_url, store=tmp_path / "store", telemetry=telemetry)
    control = bus.subscribe("t", print)._control
    bus.start()
    bus.wait_ready(LONG)
    refs = set(pykka.ActorRegistry.get_all()) - before
    inboxes = {ref.actor_class.__name__: ref.actor_inbox for ref in refs}
    assert inboxes["SubscriptionActor"] is control.mailbox
    assert inboxes["PublisherActor"] is bus._runtime.brokers.main[0].producer.mailbox
    assert inboxes["StoreActor"] is bus._runtime.store.mailbox
    assert "Tracer" in inboxes and len({id(ref.actor_inbox) for ref in refs}) == len(refs)


class Noting:
    """A codec that notes which threads decode."""

    content_type = "text/x-noted"

    def __init__(self):
        self.threads = set()

    def encode(self, data):
        return str(data).encode()

    def decode(self, body, *_):
        self.threads.add(threading.current_thread().name)
        return body.decode()


def test_no_decoder_runs_on_a_subscription(make_bus):
    def refuse(event):
        raise ValueError("no")

    bus = make_bus(codec=(codec := Noting()))
    bus.subscribe("keyed", print, key=lambda event: event.data)
    bus.subscribe("dead", refuse)
    bus.subscribe("ask", lambda event: "yes")
    bus.start()
    bus.publish("keyed", 1)
    bus.publish("dead", 2)
    assert bus.request("ask", 3) == "yes"
    bus.wait_idle(LONG)
    assert codec.threads == {"Classifier", "Worker", threading.current_thread().name}


def test_a_slow_key_function_holds_up_no_ack(make_bus):
    def key(event):
        if event.data == "slow":
            entered.set()
            go.wait(LONG)
        return event.data

    bus, got, entered, go = make_bus(), [], threading.Event(), threading.Event()
    sub = bus.subscribe("t", got.append, key=key, settle="manual")
    bus.start()
    bus.publish("t", "first")
    wait_until(lambda: got, LONG)
    bus.publish("t", "slow")
    entered.wait(LONG)
    got[0].ack()
    wait_until(lambda: bus.status().subscriptions[sub.name].counters["acked"] == 1, LONG)
    with pytest.raises(TimeoutError):
        bus.wait_idle(0.05)
    go.set()
    bus.wait_idle(LONG)
    assert [event.data for event in got] == ["first", "slow"]


def test_one_class_name_means_one_thing():
    names = collections.Counter(
        node.name.lstrip("_")
        for file in SOURCES
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert len(names) > 300
    assert [name for name, count in names.items() if count > 1] == []


class Incomparable:
    def __hash__(self):
        return 1

    def __eq__(self, other):
        raise RuntimeError("cannot compare")


@dataclasses.dataclass
class Exiting:
    number: int

    def __post_init__(self):
        if self.number == 1:
            raise SystemExit


@pytest.mark.parametrize("group", [None, "g"])
@pytest.mark.parametrize("fault", ["comparing", "decoding"])
def test_a_key_that_cannot_be_had_costs_one_event(fault, group, make_bus):
    def key(event):
        return Incomparable() if event.data.number in (0, 2) and fault == "comparing" else None

    def handle(event: Event[Exiting]):
        got.append(event.data.number)

    bus, got = make_bus(), []
    numbers, bad = ([0, 2, 3], 2) if fault == "comparing" else ([0, 1, 3], 1)
    sub = bus.subscribe("t", handle, key=key, group=group, prefetch=10)
    for number in numbers:
        bus.publish("t", {"number": number})
    bus.start()
    bus.wait_idle(LONG)
    assert got == [0, 3]
    assert [letter.event.data for letter in bus.dead_letters(sub.name)] == [{"number": bad}]
    assert not bus.status().subscriptions[sub.name].counters["restarts"]


def test_no_key_function_runs_after_unsubscribe_returns(make_bus):
    def key(event):
        keys.append(event.data)
        wait_until(lambda: sub._control.closing, LONG)

    bus, keys = make_bus(), []
    sub = bus.subscribe("t", print, key=key)
    for number in range(5):
        bus.publish("t", number)
    bus.start()
    wait_until(lambda: keys, LONG)
    sub.unsubscribe()
    assert keys == [0] and not running("Classifier")
