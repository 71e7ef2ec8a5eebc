"""Which filters a source needs, and bringing a session to have them. All of it blocks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.ports import Refusal
from eventbus.transports.mqtt import _filters, _names
from eventbus.transports.mqtt._engine import ALWAYS, IF_NEW, NEVER, Filter, reason_name
from eventbus.transports.mqtt._packets import FIRST_FAILURE

if TYPE_CHECKING:
    from collections.abc import Sequence

    from actors.values import QueueSpec
    from eventbus.transports.mqtt._client import Client
    from eventbus.transports.mqtt._client_id_lock import LockReader
    from eventbus.transports.mqtt._names import MqttSession


def filters_of(spec: QueueSpec) -> list[str]:
    """What brings a source's own events."""
    if spec.dead:
        return []
    if spec.kind == "replies":
        return [spec.name]
    if spec.kind == "queue":
        return [f"{_names.queue(spec.name)}/#"]
    return _filters.cover(binding.key for binding in spec.bindings)


def wanted_by(spec: QueueSpec, session: MqttSession, reader: LockReader) -> list[str]:
    """The filters of a dedicated source's session.

    They are shared only once there is a second member: shared filters bring no retained events,
    and Mosquitto does not save them when it stops.
    """
    filters = filters_of(spec)
    if session != _names.home(spec.name) or _names.members(spec.name, reader.reserved_headers):
        filters = [_filters.shared(text, _names.word(spec.name)) for text in filters]
    return filters if reader.denied else [*filters, f"{session.inbox}/#"]


def subscribe_transient(client: Client, spec: QueueSpec, *, retained: bool) -> None:
    """Subscribe a session that has nothing yet."""
    when = ALWAYS if retained else NEVER
    _subscribe(client, [Filter(text, retained=when) for text in filters_of(spec)])


def subscribe_dedicated(
    client: Client, spec: QueueSpec, wanted: Sequence[str], old: Sequence[str]
) -> tuple[str, ...]:
    """Subscribe a session that may have the `old` filters, and return all that it has then."""
    plain = IF_NEW if spec.retained else NEVER
    asked = [Filter(text, 1, NEVER if _filters.is_shared(text) else plain) for text in wanted]
    if 0 in _subscribe(client, asked):
        raise Refusal(
            f"{client.label} grants only QoS 0, so it would keep no events for {spec.name!r}. "
            "Allow QoS 1 there."
        )
    if not client.connack.session_present:
        return tuple(wanted)
    # An older filter stays, as an older binding does, unless it would bring second copies.
    kept = [text for text in old if not any(_filters.overlap(text, new) for new in wanted)]
    # A mark may be behind, so remove each filter's other form whether it is known of or not.
    forms = filters_of(spec)
    if client.connack.shares:
        forms += [_filters.shared(text, _names.word(spec.name)) for text in forms]
    gone = [text for text in dict.fromkeys((*old, *forms)) if text not in (*wanted, *kept)]
    client.unsubscribe(gone)
    return (*wanted, *kept)


def _subscribe(client: Client, filters: Sequence[Filter]) -> list[int]:
    codes = client.subscribe(filters)
    for asked, code in zip(filters, codes, strict=False):
        if code >= FIRST_FAILURE:
            raise Refusal(
                f"{client.label} refused the subscription to {asked.text!r}: {reason_name(code)}. "
                "Check what this user may read."
            )
    return codes
