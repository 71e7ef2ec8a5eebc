"""Where the commands find queues and dead letters: on a broker, in a store, or in a process."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal
from urllib.parse import quote, urlencode

import click

from eventbus import _validation as checks
from eventbus._addresses import Queue
from eventbus._broker import SCHEMES, Broker
from eventbus._bus import Bus
from eventbus._errors import BusError, ConfigError, NotReady, raise_problems
from eventbus.cli import _common as cli
from eventbus.cli import _remote
from eventbus.web._json import letter_as_dict

Fields = dict[str, Any]
Action = Literal["replay", "discard"]

_STORE_TIMEOUT = 30
_PROCESS_TIMEOUT = 330
"""How long to wait for a running process: a little longer than it waits for its broker."""

store_option = click.option(
    "--store",
    type=click.Path(exists=True, dir_okay=False),
    help="Use this store file, whose program is stopped.",
)
url_option = click.option(
    "--url", metavar="URL", help="Ask the running process that listens there, as status does."
)
queue_option = click.option("--queue", is_flag=True, help="GROUP is a Queue. It matters on MQTT.")


class BusSource:
    """A broker or a store, through a bus of the command's own."""

    def __init__(self, bus: Bus, queue: bool) -> None:
        self._bus = bus
        self._address = Queue if queue else str

    def queues(self, names: Sequence[str]) -> list[Fields]:
        """The named queues and groups that exist. With no names, all that can be listed."""
        found = [] if names else self._bus.queues()
        for name in names:
            with contextlib.suppress(LookupError):
                found.append(self._bus.inspect(self._address(name)))
        return [info.as_dict() for info in found]

    def letters(self, group: str, limit: int, filters: Mapping[str, Any]) -> list[Fields] | None:
        """The oldest dead letters that the filters choose. None if the group is unknown."""
        letters = self._bus.dead_letters(self._address(group), limit, **filters)
        return [*map(letter_as_dict, letters)] if letters or self._knows(group) else None

    def move(
        self, action: Action, group: str, ids: Sequence[str], filters: Mapping[str, Any]
    ) -> int | None:
        """Replay or discard, and return how many. None if the group is unknown."""
        move = self._bus.replay if action == "replay" else self._bus.discard
        count = move(self._address(group), ids or None, **filters)
        return count if count or self._knows(group) else None

    def _knows(self, group: str) -> bool:
        try:
            return bool(self.queues([group]))
        except (BusError, TimeoutError):  # The user may have rights to the dead letters alone.
            return True


class ProcessSource:
    """A running process, through its routes. Its methods are those of `BusSource`."""

    def __init__(self, url: str) -> None:
        self._url = _remote.base_url(url)

    def queues(self, names: Sequence[str]) -> list[Fields]:
        answer = _remote.ask(f"{self._url}/queues", _PROCESS_TIMEOUT)
        found = self._records(answer, "queues", "name")
        return [info for info in found if not names or info["name"] in names]

    def letters(self, group: str, limit: int, filters: Mapping[str, Any]) -> list[Fields] | None:
        query = urlencode({"limit": limit, **_texts(filters)}, errors="replace")
        try:
            answer = self._ask(group, f"?{query}")
        except _remote.NotFound:
            return None
        return self._records(answer, "dead_letters", "topic", "reason", "error", "attempts")

    def move(
        self, action: Action, group: str, ids: Sequence[str], filters: Mapping[str, Any]
    ) -> int | None:
        body = _texts(filters) | ({"ids": ids} if ids else {})
        try:
            answer = self._ask(group, f"/{action}", body or {"all": True})
        except _remote.NotFound:
            return None
        if not isinstance(answer, dict) or not isinstance(count := answer.get("count"), int):
            raise self._wrong_answer("a count")
        return count

    def _ask(self, group: str, rest: str, body: object = None) -> Any:
        raise_problems(checks.name("GROUP", group))
        url = f"{self._url}/dead/{quote(group, safe='')}{rest}"
        return _remote.ask(url, _PROCESS_TIMEOUT, _remote.token(), body)

    def _records(self, answer: Any, key: str, *fields: str) -> list[Fields]:
        """The list under a key of an answer, if each of its items has these fields."""
        found = answer.get(key) if isinstance(answer, dict) else None
        if not isinstance(found, list) or not all(
            isinstance(one, dict) and one.keys() >= {*fields} for one in found
        ):
            raise self._wrong_answer(f"the {key.replace('_', ' ')} of a bus")
        return found

    def _wrong_answer(self, wanted: str) -> NotReady:
        return NotReady(f"{self._url} answers, but not with {wanted}. Check the URL.")


def _texts(filters: Mapping[str, Any]) -> Fields:
    return {name: one.isoformat() if name == "since" else one for name, one in filters.items()}


@contextlib.contextmanager
def open_bus(store: str | None) -> Iterator[Bus]:
    """A bus on the brokers and the store that the user named."""
    cli.log_to_stderr(logging.CRITICAL)
    for broker in map(Broker, cli.broker_urls()):  # Connecting would create a mistyped file.
        path = broker._endpoints[0].path
        if SCHEMES[broker._scheme].names_file and not os.path.exists(path):
            raise ConfigError(f"There is no file {path}. Check the broker's URL.")
    if store is None:
        yield cli.make_bus()  # Admin operations make their own connections.
    else:
        with cli.started(cli.make_bus(store=store), _STORE_TIMEOUT) as bus:
            yield bus


@contextlib.contextmanager
def open_source(
    url: str | None, store: str | None, queue: bool
) -> Iterator[BusSource | ProcessSource]:
    """The source that the options name."""
    if url is None:
        with open_bus(store) as bus:
            yield BusSource(bus, queue)
    elif store is not None or cli.named_brokers():
        raise click.UsageError("With --url, leave out --broker and --store: the process has those.")
    else:
        yield ProcessSource(url)


def note_unknown(group: str) -> None:
    """Say that a group does not exist."""
    cli.note(f"The group or queue {group!r} is unknown. Check its name, and see: eventbus queues")
