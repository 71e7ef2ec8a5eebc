"""The routes under `/dead`, which need the token."""

import asyncio
import hashlib
import hmac
import logging
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, TypeVar
from weakref import WeakValueDictionary

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from eventbus._bus import Bus
from eventbus._dead_letters import OUTBOX
from eventbus._errors import ConfigError
from eventbus._validation import counted
from eventbus.web._json import letter_as_dict
from eventbus.web._responses import RouteThreads, json_response

log = logging.getLogger("eventbus")

_MAX_BODY = 4 * 2**20
_NonEmpty = Annotated[str, msgspec.Meta(min_length=1)]


class _RouteFilters(msgspec.Struct, forbid_unknown_fields=True):
    """The filters of a request. A misspelt or empty one is refused, as it would choose all."""

    reason: _NonEmpty | None = None
    error: _NonEmpty | None = None
    since: _NonEmpty | None = None

    def filters(self) -> dict[str, Any]:
        """The filters that were given, as keyword arguments for the bus."""
        try:
            since = self.since and datetime.fromisoformat(self.since)
        except ValueError:
            raise ConfigError(
                "since must be in ISO 8601, such as 2030-01-31T12:00:00Z. In a URL, write + as %2B."
            ) from None
        given = {"reason": self.reason, "error": self.error, "since": since}
        return {name: value for name, value in given.items() if value is not None}


class _ListQuery(_RouteFilters):
    """The query of a GET."""

    limit: Annotated[int, msgspec.Meta(ge=1)] = 100


class _MoveBody(_RouteFilters):
    """The body of a POST."""

    ids: list[str] | None = None
    all: bool = False


_Input = TypeVar("_Input", bound=_RouteFilters)


class DeadLetterRoutes:
    """Lists, replays and discards a bus's dead letters for a client that has the token."""

    def __init__(self, bus: Bus, token: object, on_moved: Callable[[], None]) -> None:
        self._bus = bus
        self._digest = _digest(_checked(token).encode()) if token not in (None, "") else None
        self._on_moved = on_moved
        self._threads = RouteThreads(4)
        self._group_locks = WeakValueDictionary[str, asyncio.Lock]()

    @property
    def enabled(self) -> bool:
        """Whether there is a token."""
        return self._digest is not None

    async def answer(self, request: Request, path: str) -> Response:
        """Answer a request for `/dead/PATH`."""
        self._authorize(request)
        if request.method != "POST":
            query = _parsed(
                lambda: msgspec.convert(dict(request.query_params), _ListQuery, strict=False),
                "The query takes limit, reason, error and since.",
            )
            return await self._run_locked(path, lambda: self._list(path, query))
        group, _, action = path.rpartition("/")
        if not group or action not in ("replay", "discard"):
            raise HTTPException(404, "POST to /dead/GROUP/replay or /dead/GROUP/discard.")
        body = await _move_body(request)
        return await self._run_locked(group, lambda: self._move(group, action, body))

    def _authorize(self, request: Request) -> None:
        if self._digest is None:
            raise HTTPException(
                403,
                "Dead letters are off, since this process has no token. Start it with "
                "EVENTBUS_TOKEN set, or give eventbus.web a token.",
            )
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(_digest(given.strip().encode("latin-1")), self._digest)
        if not right or scheme.lower() != "bearer":
            text = "The token is missing or wrong. Send it as: Authorization: Bearer TOKEN"
            raise HTTPException(401, text, {"WWW-Authenticate": "Bearer"})

    async def _run_locked(self, group: str, call: Callable[[], Response]) -> Response:
        """Run one call at a time for each group: a broker hides the letters that a call holds."""
        async with self._group_locks.setdefault(group, asyncio.Lock()):
            return await self._threads.run(call)

    def _list(self, group: str, query: _ListQuery) -> Response:
        if not (letters := self._bus.dead_letters(group, query.limit, **query.filters())):
            self._check_known(group)
        return json_response({"dead_letters": [letter_as_dict(letter) for letter in letters]})

    def _move(self, group: str, action: str, body: _MoveBody) -> Response:
        move = self._bus.replay if action == "replay" else self._bus.discard
        try:
            count = move(group, body.ids, **body.filters())
        finally:
            self._on_moved()
        if count:
            log.info("A request %sed %s of %r", action, counted(count, "dead letter"), group)
        else:
            self._check_known(group)
        return json_response({"count": count})

    def _check_known(self, group: str) -> None:
        if group != OUTBOX.name and group not in self._bus._subscriber.dead_letters:
            try:
                self._bus.inspect(group)
            except LookupError as error:
                raise HTTPException(404, str(error)) from None


def _checked(token: object) -> str:
    if isinstance(token, str) and token.isascii() and token.isprintable() and token.strip():
        return token.strip()
    raise ConfigError(
        "The token must be a str of printable ASCII characters, so that a header can carry it. "
        "Make one with secrets.token_urlsafe()."
    )


def _digest(token: bytes) -> bytes:
    """Hash a token, so that the time of a comparison does not reveal its length."""
    return hashlib.sha256(token).digest()


def _parsed(parse: Callable[[], _Input], usage: str) -> _Input:
    try:
        return parse()
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"{error}. {usage}") from None


async def _move_body(request: Request) -> _MoveBody:
    usage = 'Send JSON with "ids", with "reason", "error" or "since", or {"all": true}.'
    if request.query_params:
        raise ConfigError(f"A POST takes no query. {usage}")
    text = bytearray()
    try:
        async for chunk in request.stream():
            text += chunk
            if len(text) > _MAX_BODY:
                raise HTTPException(413, "The body is over 4 MiB. Send fewer ids, or use a filter.")
    except ClientDisconnect:
        raise ConfigError("The body was cut short.") from None
    body = _parsed(lambda: msgspec.json.decode(text, type=_MoveBody), usage)
    if body.all and body.ids is not None:
        raise ConfigError(f'"all" cannot go with "ids". {usage}')
    if not (body.all or body.ids is not None or body.filters()):
        raise ConfigError(f"The body chooses no dead letters. {usage}")
    return body
