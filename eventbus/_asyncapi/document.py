"""Lays out a bus's brokers and operations as the parts of an AsyncAPI 3 document."""

import inspect
import json
import re
from collections import abc
from typing import Any, Never, NoReturn, get_args, get_origin

import msgspec

from actors.cloudevents import REQUIRED
from actors.model import Binding
from eventbus._asyncapi.operations import Operation, Source
from eventbus._asyncapi.schemas import Json, Mode, SchemaCatalog, identifier
from eventbus._broker import SCHEMES, Broker, WireProtocol
from eventbus._codecs import BYTES, Format
from eventbus._codecs._media import CLOUDEVENTS, is_json
from eventbus._codecs._objects import plain
from eventbus._executors import annotations
from eventbus._executors.middleware import Function, signature_of
from eventbus._runtime.runtime import Runtime
from eventbus._topics import slashed

_WILDCARDS = {"*": ("word", "Any one word."), "#": ("words", "Any number of words, or none.")}
_RESERVED = re.compile("[{}?#]")
"""Finds a character that has a meaning of its own in a channel's address."""


class NamedObjects(dict[str, Json]):
    """The objects in one part of a document, each under a name of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._names: dict[str, str] = {}
        self._numbers: dict[str, int] = {}

    def add(self, wanted: str, value: Json) -> str:
        """Add an object, unless it was added before, and return its name."""
        name = base = identifier(wanted)
        if (key := json.dumps([base, value])) not in self._names:
            while name in self:
                self._numbers[base] = self._numbers.get(base, 1) + 1
                name = f"{base}_{self._numbers[base]}"
            self._names[key], self[name] = name, value
        return self._names[key]


class Document:
    """Builds a document from operations. Only the constructor needs the runtime's lock."""

    def __init__(self, runtime: Runtime) -> None:
        self._title, self._codec = runtime.name or "eventbus", runtime.codec
        self._servers = NamedObjects()
        self._channels = NamedObjects()
        self._operations = NamedObjects()
        self._messages = NamedObjects()
        self._schemas = SchemaCatalog()
        brokers = runtime.brokers
        clients = [*brokers.main, *(one.broker for one in brokers.connectors.values())]
        self._settings = {one.name: brokers.settings.get(one.name) for one in clients}
        self._bodies_only = {one.name for one in clients if not one.transport.carries_properties}
        self._hosts: dict[str, list[str]] = {}
        """The names of each broker's servers."""
        for name, broker in self._settings.items():
            # A channel that names no server is on all, so beside connectors the process is one.
            own = [{"host": "localhost", "protocol": "in-process"}] * (len(clients) > 1)
            servers = own if broker is None else _servers_of(broker)
            self._hosts[name] = [self._servers.add(name.lstrip("$"), one) for one in servers]

    def add(self, operation: Operation) -> None:
        """Add an operation, once for each way in which its brokers spell its address."""
        spellings: dict[str, list[str]] = {}
        for name in operation.brokers:
            channel = _channel_of(operation.address, self._settings[name])
            spellings.setdefault(json.dumps(channel), []).append(name)
        for channel_text, brokers in spellings.items():
            name = self._channel(_name_of(operation.address), json.loads(channel_text), brokers)
            messages = []
            if operation.data_type is not None or operation.codec is not None:
                mode: Mode = "serialization" if operation.action == "send" else "validation"
                messages = [self._message(name, operation.data_type, operation.codec, mode)]
            if operation.action is None:
                continue
            made: Json = {"action": operation.action, "channel": {"$ref": f"#/channels/{name}"}}
            made |= {"messages": messages} if messages else {}
            if (handler := operation.handler) is not None:
                made |= _described(handler)
                can_answer = [one for one in brokers if one not in self._bodies_only]
                if operation.answers and can_answer and (answer := _answer_of(handler)):
                    made["reply"] = self._reply(name, answer, can_answer)
            made |= {f"x-eventbus-{key}": value for key, value in operation.extensions.items()}
            self._operations.add(f"{operation.action}.{name}", made)

    def finished(self) -> Json:
        """The whole document, in which no two places share an object."""
        for name, channel in self._channels.items():
            if "messages" not in channel:
                self._message(name, None, None, "validation")
        document = {
            "asyncapi": "3.0.0",
            "info": {"title": self._title, "version": "0.0.0"},
            "defaultContentType": _content_type(self._codec),
            **({"servers": self._servers} if self._servers else {}),
            "channels": self._channels,
            "operations": self._operations,
            "components": {"messages": self._messages, "schemas": self._schemas.components},
        }
        copy: Json = json.loads(json.dumps(document))
        return copy

    def _channel(self, name: str, channel: Json, brokers: list[str]) -> str:
        servers = [{"$ref": f"#/servers/{one}"} for b in brokers for one in self._hosts[b]]
        return self._channels.add(name, channel | ({"servers": servers} if servers else {}))

    def _message(self, channel: str, kind: Any, codec: Format | None, mode: Mode) -> Json:
        """Add a message to a channel, and return the reference by which an operation names it."""
        codec, title = codec or self._codec, "data" if kind is None else _title_of(kind)
        content_type = codec.content_type
        if kind is bytes or content_type == BYTES:
            content_type, payload = BYTES, {"type": "string", "format": "binary"}
        elif kind is None:
            payload = {"type": "string"} if codec.name == "text" else {}
        else:
            payload = self._schemas.of(kind, mode)
        if codec.wrap is not None:
            content_type, payload = CLOUDEVENTS, _in_envelope(payload, content_type)
        message = {"name": title, "contentType": content_type, "payload": payload}
        name = self._messages.add(title, message)
        listed = self._channels[channel].setdefault("messages", {})
        listed[name] = {"$ref": f"#/components/messages/{name}"}
        return {"$ref": f"#/channels/{channel}/messages/{name}"}

    def _reply(self, asked: str, kind: object, brokers: list[str]) -> Json:
        name = self._channel(f"{asked}.reply", {"address": None}, brokers)
        return {
            "address": {
                "location": "$message.header#/reply_to",
                "description": "The request's reply_to, or on MQTT its Response Topic.",
            },
            "channel": {"$ref": f"#/channels/{name}"},
            "messages": [self._message(name, kind, None, "serialization")],
        }


def _servers_of(broker: Broker) -> list[Json]:
    """A server for each host of a broker, made from its label, which has no login and no query."""
    protocol, servers = SCHEMES[broker._scheme].protocol(broker), []
    for endpoint in broker._endpoints:
        scheme, _, rest = endpoint.label.partition("://")
        if SCHEMES[broker._scheme].names_file:  # Its folder differs from machine to machine.
            rest = "/" + rest.rpartition("/")[2]
        host, slash, path = rest.partition("/")
        server = {
            "host": host or "localhost",
            "pathname": slash + path,
            "protocol": protocol.name + "s" * endpoint.secure if protocol.name else scheme,
            "protocolVersion": protocol.version,
            "description": f"{scheme}://{rest}",
        }
        servers.append({field: value for field, value in server.items() if value})
    return servers


def _name_of(source: Source) -> str:
    """What to call a channel."""
    if isinstance(source, str):
        return source
    words = [_WILDCARDS[word][0] if word in _WILDCARDS else word for word in source.key.split(".")]
    return ".".join(filter(None, [source.exchange and source.exchange.name, *words]))


def _channel_of(source: Source, broker: Broker | None) -> Json:
    """A channel as the broker's other clients see it, without its servers and messages."""
    protocol = SCHEMES[broker._scheme].protocol(broker) if broker else WireProtocol()
    if isinstance(source, str):
        topic = protocol.queue_topic(source)
        channel = _address([topic], "", wild=False) | {"x-eventbus-queue": source}
    elif source.exchange is None or source.exchange.type == "topic":
        words, separator = source.key.split("."), "."
        if protocol.slashes:
            words, separator = [one if one in _WILDCARDS else slashed(one) for one in words], "/"
        channel = _address(words, separator, wild=True)
        channel |= {"x-eventbus-pattern": source.key} if _WILDCARDS.keys() & words else {}
    else:
        channel = _address([source.key], "", wild=False)
    if isinstance(source, Binding) and source.exchange is not None:
        match = msgspec.json.decode(msgspec.json.encode(source.match, enc_hook=plain))
        exchange = source.exchange._asdict() | ({"match": match} if match else {})
        channel["x-eventbus-exchange"] = exchange
    if broker is not None and protocol.bindings is not None:
        channel["bindings"] = protocol.bindings(source, broker)
    return channel


def _address(words: list[str], separator: str, *, wild: bool) -> Json:
    """A channel's address. Wildcards, and words with a reserved character, become parameters."""
    parts, parameters = [], {}
    for place, word in enumerate(words, 1):
        parameter: Json = {"enum": [word]}
        if wild and word in _WILDCARDS:
            name, parameter = _WILDCARDS[word][0], {"description": _WILDCARDS[word][1]}
        elif _RESERVED.search(word):
            name = "word"
        else:
            parts.append(word)
            continue
        parameters[f"{name}{place}"] = parameter
        parts.append(f"{{{name}{place}}}")
    return {"address": separator.join(parts)} | ({"parameters": parameters} if parameters else {})


def _content_type(codec: Format) -> str:
    return codec.content_type if codec.wrap is None else CLOUDEVENTS


def _in_envelope(data: Json, content_type: str) -> Json:
    """The schema of a CloudEvent that holds such data."""
    inside = {"data": data} if is_json(content_type) else {"data_base64": {"type": "string"}}
    attributes = {name: {"type": "string"} for name in REQUIRED}
    return {"type": "object", "required": [*REQUIRED], "properties": attributes | inside}


def _title_of(kind: Any) -> str:
    """The name of a type, without modules."""
    return kind.__name__ if isinstance(kind, type) else re.sub(r"[\w.<>]+\.", "", str(kind))


def _described(handler: Function) -> Json:
    """The name and the docstring of a handler that is written in Python."""
    if not inspect.isfunction(function := annotations.function_of(handler)):
        return {}
    described = {"title": function.__qualname__.rpartition("<locals>.")[2]}
    if function.__doc__:
        described["description"] = inspect.cleandoc(function.__doc__)
    return described


def _answer_of(handler: Function) -> object:
    """The type that a handler is annotated to return. None if it names none, or is unreadable."""
    try:
        written = signature_of(handler, follow_wrapped=True).return_annotation
        hint = annotations._resolved(written, annotations.function_of(handler), ())
    except Exception:
        return None
    if get_origin(hint) in (abc.Awaitable, abc.Coroutine):
        hint = get_args(hint)[-1]
    vague = inspect.Signature.empty, type(None), Any, object, NoReturn, Never
    return None if hint in vague else hint
