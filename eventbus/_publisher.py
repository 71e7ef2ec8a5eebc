"""From a call of `publish` to an inlet. All of it runs on the publisher's thread."""

from __future__ import annotations

import itertools
import logging
import os
from sys import modules
from time import monotonic, time
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from actors import ticket as tickets
from actors.ports import UNBOUNDED
from actors.values import EMPTY, TOPIC, Failure, Message, Outgoing, ToExchange, ToQueue, ToReply
from eventbus import _checks as checks
from eventbus._addresses import GLOBAL_DLQ, Exchange, Queue
from eventbus._codecs import REFERENCE, resolve
from eventbus._errors import ConfigError, Full, error_for, raise_problems
from eventbus._handling._room import Later, overdraw
from eventbus._handling._scope import current, in_handler
from eventbus._headers import check_text, freeze
from eventbus._links import adapter, is_system
from eventbus._places import queue_place
from eventbus._receipt import Receipt
from eventbus._topics import parse_topic

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from actors.plan import Link
    from actors.values import Delivery, Target
    from eventbus._codecs import Codec, Format
    from eventbus._engine import Engine
    from eventbus._handling._scope import Scope
    from eventbus._places import Place

log = logging.getLogger("eventbus")

ERROR_HEADER = "eventbus-error"
RESERVE = 2048
"""How far past a full backlog handlers may publish, so that a cycle of them keeps moving."""
HANDLER_PATIENCE = 5.0
_ROUTES = 4096
_LONGEST_TTL = 30 * 86_400
_new = tuple.__new__


class Route(NamedTuple):
    """What an address to publish to means."""

    target: Target
    topic: str
    links: tuple[Link, ...]
    check: Callable[[Outgoing], None] | None
    """With `put`, the short way, for one link that takes a message as it is."""
    put: Callable[[Outgoing], bool] | None


class Sending(Protocol):
    """Telemetry's view of one publish."""

    carrier: dict[str, str]
    """Its context, as headers."""

    def end(self, outcome: object) -> None:
        """With its ticket's outcome, or what the call raised. Never blocks or raises."""


class Tap(Protocol):
    """Telemetry's view of a publisher."""

    def begin(self, link: Link, outgoing: Outgoing, relayed: bool) -> Sending:
        """An event is about to be checked and sent. Never blocks or raises.

        One that a child process has `relayed` has its caller's context in its headers.
        """


class Publisher:
    """Safe from any thread."""

    outer_scope: Scope | None = None
    """Set in a worker process, for the threads that a handler starts."""

    def __init__(
        self,
        engine: Engine,
        name: str | None,
        codec: Format,
        max_pending: int,
        know: Callable[[Place], Place],
    ) -> None:
        self._engine = engine
        self._name = name
        self._format = codec
        self._max_pending = max_pending
        self._know = know
        self._stored = engine.links.stored
        self.routes: dict[object, Route] = {}
        self.tap: Callable[[], Tap | None] = lambda: None
        """Gives None while telemetry is off, as it is until OpenTelemetry is imported."""
        self._seed()
        engine.on_fork.append(self._seed)

    def new_id(self) -> str:
        """32 hex digits: random for this bus and process, then a count."""
        return f"{self._prefix}{next(self._count)}"

    def publish(
        self,
        address: object,
        data: object,
        persist: bool = True,
        headers: Mapping[str, Any] | None = None,
        id: str | None = None,
        correlation_id: str | None = None,
        codec: str | Codec | None = None,
        content_type: str | None = None,
        mandatory: bool = False,
        ttl: float | None = None,
        retain: bool = False,
        timeout: float | None = None,
        reply_to: str | None = None,
    ) -> Receipt:
        """See `Bus.publish`. This is the hottest path of the library."""
        try:
            route = self.routes[address]
        except (KeyError, TypeError):
            route = self.route(address)
        target, topic, _, check, put = route
        form = self._format if codec is None else resolve(codec)
        body, kind = form.encode(data)
        receipt = Receipt()
        receipt.id = own_id = f"{self._prefix}{next(self._count)}"
        persist = not not persist  # noqa: SIM208 (quicker than a call)
        message = _new(
            Message,
            (
                topic,
                body,
                kind,
                own_id,
                time(),
                EMPTY,
                None,
                reply_to,
                persist,
                None,
                retain,
                0,
                None,
            ),
        )
        if not (headers is None and ttl is None and id is correlation_id is content_type is None):
            message = _detailed(message, headers, id, correlation_id, content_type, ttl)
            receipt.id = message.id or own_id
        if form.wrap is not None or kind is REFERENCE:
            put = None
        outgoing = _new(Outgoing, (target, message, receipt, mandatory, persist and self._stored))
        if "opentelemetry" in modules and (tap := self.tap()) is not None:
            explicit = id is not None or content_type is not None
            sending = tap.begin(route.links[0], outgoing, False)
            self._send_watched(sending, route.links, outgoing, form, explicit, timeout)
        elif put and check and (timeout is None or type(timeout) is Later) and self._engine.running:
            check(outgoing)
            if not put(outgoing):
                self.send(route.links, outgoing, timeout)
        else:
            explicit = id is not None or content_type is not None
            self._send_any(route.links, outgoing, form, explicit, timeout)
        if receipt._outcome is not True:
            self.follow(receipt, route.links, persist)
        return receipt

    def route(self, address: object) -> Route:
        """Resolve an address, and remember the answer. Raises `ConfigError`."""
        if isinstance(address, Route):  # A request goes to each of several brokers by itself.
            return address
        links = self._engine.links
        target: Target = TOPIC
        if isinstance(address, Queue):
            where, source = self._know(queue_place(address, links))
            raise_problems(p for link in where for p in adapter(link).source_problems(source))
            target, topic = ToQueue(source), source.name
        elif isinstance(address, Exchange):
            where, name = links.locate(address.name)
            target, topic = ToExchange(name, address.type), address.key
            if address.match:
                raise ConfigError("match is for subscribing. To publish, give headers= instead.")
        elif isinstance(address, str) and address != GLOBAL_DLQ:
            where, rest = links.locate(address)
            if is_system(topic := parse_topic(rest)):
                raise ConfigError(f"The topic {address!r} is the bus's own. Choose another.")
        else:
            raise ConfigError(
                "The address to publish to must be a topic such as 'orders.created', a Queue or "
                f"an Exchange, and is {address!r}."
            )
        route = Route(target, topic, where, None, None)
        if len(where) == 1 and adapter(where[0]).carries_properties:
            route = route._replace(check=adapter(where[0]).check, put=where[0].inlet.put)
        if len(self.routes) >= _ROUTES:
            self.routes.clear()
        self.routes[address] = route
        return route

    def send(self, links: Sequence[Link], outgoing: Outgoing, timeout: float | None) -> None:
        """Hand an event that is checked and ready to these links, or raise `Full` or `Closed`."""
        self._admit([(link, outgoing) for link in links], timeout)

    def send_relayed(self, links: Sequence[Link], event: Outgoing, timeout: float | None) -> None:
        """As `send`, for what a child process has published. Its span is made here."""
        if "opentelemetry" in modules and (tap := self.tap()) is not None:
            sending = tap.begin(links[0], event, True)
            self._send_watched(sending, links, event, resolve("bytes"), False, timeout)
        else:
            self.send(links, event, timeout)

    def follow(self, receipt: Receipt, links: Sequence[Link], persist: bool) -> None:
        """See to an event that was not safe at once."""
        outcome = receipt._outcome
        if isinstance(outcome, Failure):
            if outcome.kind == "closed":
                raise error_for(outcome)
            if links[0].gate is None:
                log.warning("Event %r was not accepted: %s", receipt.id, outcome.text)
                if (runtime := self._engine.runtime) is not None:
                    runtime.board.turned_down += 1
        scope = current.get()
        if scope is not None and scope.calling and persist:
            scope.receipts.append(receipt)

    def reply(self, request: Delivery, value: object) -> None:
        """See `Answers.reply`."""
        receipt = self._answer(request, value, EMPTY)
        if (scope := current.get()) is not None:
            # The request is acked once its answer is out. Nobody may be waiting for it by then.
            guard = Receipt()
            tickets.when_resolved(receipt, lambda: tickets.resolve(guard))
            scope.receipts.append(guard)

    def reply_error(self, request: Delivery, text: str) -> None:
        """See `Answers.reply_error`."""
        line = "".join(c if c.isprintable() else " " for c in text[:1000])
        try:
            self._answer(request, line, freeze({ERROR_HEADER: line}))
        except Exception:
            log.exception("The error of request %r could not be sent back", request.message.id)

    def _answer(self, request: Delivery, value: object, headers: Any) -> Receipt:
        asked, form, receipt = request.message, self._format, Receipt()
        link = self._engine.plan.links.get(request.flow.link)
        if link is None or (link.gate is None and self._engine.links.main[0].gate is not None):
            link = self._engine.links.main[0]  # It came back from a retry in the store.
        if headers is not EMPTY and form.wrap is None:
            form = resolve("json")
        body, kind = form.encode(value)
        receipt.id = self.new_id()
        correlation_id = asked.correlation_id or asked.id
        message = Message("", body, kind, receipt.id, time(), headers, correlation_id, None, False)
        outgoing = Outgoing(ToReply(asked.reply_to or ""), message, receipt)
        link.inlet.put(self._fitted(link, outgoing, form, explicit=False), UNBOUNDED)
        return receipt

    def _send_any(
        self,
        links: Sequence[Link],
        outgoing: Outgoing,
        form: Format,
        explicit: bool,
        timeout: float | None,
    ) -> None:
        self._admit(
            [(link, self._fitted(link, outgoing, form, explicit)) for link in links], timeout
        )

    def _send_watched(
        self,
        sending: Sending,
        links: Sequence[Link],
        outgoing: Outgoing,
        form: Format,
        explicit: bool,
        timeout: float | None,
    ) -> None:
        ticket = outgoing.ticket
        try:
            copies = [
                (link, self._carrying(sending.carrier, link, outgoing, form, explicit))
                for link in links
            ]
            self._admit(copies, timeout)
        except BaseException as error:
            sending.end(error)
            raise
        if ticket._outcome is not None:
            sending.end(ticket._outcome)
        else:
            tickets.when_resolved(ticket, lambda: sending.end(ticket._outcome))

    def _carrying(
        self, carrier: dict[str, str], link: Link, outgoing: Outgoing, form: Format, explicit: bool
    ) -> Outgoing:
        """As `_fitted`, with as much of a trace's context as there is room for."""
        while carrier and (form.wrap is not None or adapter(link).carries_properties):
            try:
                traced = outgoing._replace(message=_with_context(outgoing.message, carrier))
                return self._fitted(link, traced, form, explicit)
            except Exception:
                lighter = {name: value for name, value in carrier.items() if name != "baggage"}
                carrier = lighter if lighter != carrier else {}
        return self._fitted(link, outgoing, form, explicit)

    def _fitted(self, link: Link, outgoing: Outgoing, form: Format, explicit: bool) -> Outgoing:
        """The event as one link can carry it. Raises if it cannot."""
        transport, message = adapter(link), outgoing.message
        if form.content_type is REFERENCE and link.gate is not None:
            raise ConfigError(
                "The reference codec hands over the object itself, so it works in this process "
                "only. On a broker, use codec='json'."
            )
        if form.wrap is not None:
            message = form.wrap(message, self._name)
            if not transport.carries_properties:
                message = message._replace(headers=EMPTY, correlation_id=None, reply_to=None)
            outgoing = outgoing._replace(message=message)
        elif explicit and not transport.carries_properties:
            raise ConfigError(
                "MQTT 3.1.1 cannot carry an id or a content type. Use mqtt_version='5', or "
                "codec='cloudevents', which puts them in the body."
            )
        transport.check(outgoing)
        return outgoing

    def _admit(self, copies: list[tuple[Link, Outgoing]], timeout: float | None) -> None:
        engine, inside, limit = self._engine, in_handler(), checks.seconds(timeout)
        if type(timeout) is Later and engine.state != "new":
            try:
                self._admit(copies, 0)
            except Full:
                timeout.retry = lambda: self._admit(copies, 0)
            return
        scope = current.get() or self.outer_scope
        if not engine.running and scope is not None and scope.relay is not None:
            scope.relay(engine, copies, timeout)
            return
        if len(copies) > 1:
            whole = copies[0][1].ticket
            copies = [(link, one._replace(ticket=tickets.Ticket())) for link, one in copies]
            needed = len(copies) if engine.confirm_all else 1
            tickets.combine(whole, [one.ticket for _, one in copies], needed)
        if not engine.running and self._keep_until_start(copies, inside):
            return
        reserve = RESERVE if inside else 0
        deadline = monotonic() + (HANDLER_PATIENCE if inside and timeout is None else limit)
        if len(copies) == 1:
            link, outgoing = copies[0]
            while not link.inlet.put(outgoing, reserve):
                if inside and timeout is None and overdraw(link, outgoing):
                    return
                self._wait_for_room(link, outgoing, reserve, deadline)
            return
        # All or none: an event that raises `Full` must have gone nowhere.
        for link, outgoing in copies:
            while not link.inlet.wait_for_room(outgoing, reserve, 0):
                if link.gate is not None and not engine.confirm_all:
                    link.gate.shed()
                self._wait_for_room(link, outgoing, reserve, deadline)
        for link, outgoing in copies:
            link.inlet.put(outgoing, UNBOUNDED)

    def _keep_until_start(self, copies: list[tuple[Link, Outgoing]], inside: bool) -> bool:
        engine = self._engine
        if inside and engine.state == "stopping":
            return False
        engine.check_open()
        with engine.lock:
            if engine.state != "new":
                return False
            if len(engine.early) >= self._max_pending:
                raise Full(
                    f"{self._max_pending:,} events wait for a bus that is not started. "
                    "Call start() first, or raise max_pending."
                )
            engine.early.append(copies)
            return True

    def _wait_for_room(self, link: Link, outgoing: Outgoing, reserve: int, deadline: float) -> None:
        # In short spells, so that a publisher that waits notices when the bus stops.
        if link.inlet.wait_for_room(outgoing, reserve, min(max(deadline - monotonic(), 0), 0.1)):
            return
        if not reserve:
            self._engine.check_open()
        if monotonic() >= deadline:
            full = "a subscription's queue" if link.gate is None else "the backlog for the broker"
            store = ", or the store," if self._stored else ""
            raise Full(
                f"There is no room for an event on {outgoing.message.topic!r}: {full}{store} is "
                "full. See bus.status(); then wait longer, or raise the limit."
            )

    def _seed(self) -> None:
        self._prefix = os.urandom(10).hex()
        self._count = itertools.count(10**11)


def _with_context(message: Message, carrier: dict[str, str]) -> Message:
    """Headers that a handler passes on hold the context of the event before, which gives way."""
    if message.headers is not EMPTY:
        stale = {*carrier, "tracestate"} if "traceparent" in carrier else carrier
        carrier = {k: v for k, v in message.headers.items() if k.lower() not in stale} | carrier
    return _new(Message, (*message[:5], freeze(carrier), *message[6:]))


def _detailed(
    message: Message,
    headers: Mapping[str, Any] | None,
    id: str | None,
    correlation_id: str | None,
    content_type: str | None,
    ttl: float | None,
) -> Message:
    topic, body, kind, own_id, now, _, _, reply_to, persist, expires, *rest = message
    if ttl is not None:
        raise_problems(checks.number("ttl", ttl))
        if ttl > _LONGEST_TTL:
            raise ConfigError(f"ttl is at most 30 days: {_LONGEST_TTL:,} seconds.")
        expires = monotonic() + ttl
    if content_type is not None and kind is not REFERENCE:
        kind = check_text("content_type", content_type)
    if id is not None:
        own_id = check_text("id", id)
    if correlation_id is not None:
        correlation_id = check_text("correlation_id", correlation_id)
    details = (own_id, now, freeze(headers), correlation_id, reply_to, persist, expires)
    return _new(Message, (topic, body, kind, *details, *rest))
