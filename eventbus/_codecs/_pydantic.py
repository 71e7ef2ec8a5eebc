"""Validates data as a pydantic type, and warns of a model's fields that cannot be read back.

It is imported only once a program has shown such a type.
"""

import logging
import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import pydantic
from pydantic_core import to_json

from eventbus._codecs._schemas import Schema, SchemaNode, fields, validate_as_json

log = logging.getLogger("eventbus")

_MASK = "*" * 10
"""The text that pydantic writes for a secret, which is the only sign of one in an `Any` field."""
_MASKS = re.compile(r"pydantic\.types\.(_serialize_secret|_?Secret.*serialize)").match
"""Matches the names of the functions with which pydantic masks secrets."""
_parse = msgspec.json.Decoder().decode
_warned: WeakKeyDictionary[type, object] = WeakKeyDictionary()


class Validator:
    """Makes values of one type. Raises `TypeError` if pydantic does not know the type."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
            self._adapter = None
            self._text: Callable[[Any], Any] = kind.model_validate_json
            self._python: Callable[..., Any] = kind.model_validate
            return
        try:
            self._adapter = adapter = pydantic.TypeAdapter(kind)
        except pydantic.PydanticUserError as error:
            raise TypeError(error.message.partition(". ")[0]) from None
        self._text, self._python = adapter.validate_json, adapter.validate_python

    @cached_property
    def schema(self) -> Schema:
        """The type's schema, read at first use: a model may refer to one that is defined later."""
        adapter = self._adapter
        return Schema(dict(adapter.core_schema if adapter else self._kind.__pydantic_core_schema__))

    @cached_property
    def _is_simple(self) -> bool:
        """Whether pydantic can be given the input, and its errors be shown, as they are."""
        return self.schema.symmetric and not self._has_secret

    @cached_property
    def _has_secret(self) -> bool:
        return any(map(_is_secret, self.schema.nodes(self.schema.root)))

    def json_decoder(self) -> Callable[[bytes], Any]:
        """The quickest function that gives the value in a body of JSON."""
        if getattr(self._kind, "__pydantic_complete__", True) and self._is_simple:
            return self._text
        return self._from_body

    def _from_body(self, body: bytes) -> Any:
        return self._text(body) if self._is_simple else self.from_value(_parse(body), "json")

    def from_value(self, value: object, source: str) -> Any:
        """The value for data whose `source` is "json", "msgpack" or "python"."""
        try:
            if not self.schema.symmetric:
                value = self.schema.restore(value)
                if source == "json":
                    return validate_as_json(self._text, self._python, value)
            elif source == "json":
                return self._text(to_json(value))
            # Models are packed with dates as text, which a strict one would refuse.
            return self._python(value, strict=False) if source == "msgpack" else self._python(value)
        except pydantic.ValidationError as error:
            if not self._has_secret:
                raise
            # pydantic's own message quotes the input.
            causes = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError(f"Not a valid {error.title}. {'; '.join(causes)}") from None


validator_for: Callable[[Any], Validator] = lru_cache(maxsize=1024)(Validator)


def warn_of_losses(model: Any, dumped: object) -> None:
    """Log, once for each class in a model, the fields that a handler would not get back."""
    validator = validator_for(type(model))
    schema = validator.schema
    written = schema.nodes(schema.root, lambda n: _is_custom(n) or n.get("serialization_exclude"))
    losses = {node["cls"]: _lost(schema, node) for node in written if _is_class(node)}
    top = next(node for node in schema.nodes(schema.root) if node["type"] == "model")
    # Only a trial shows what the application's serializers and validators make of a value.
    suspects = [
        name
        for name, field in fields(top).items()
        if _is_custom(top)
        or any(map(_is_custom, schema.nodes(field)))
        or (any(map(_is_validator, schema.nodes(field))) and not any(losses.values()))
        or (_MASK in repr(getattr(model, name)) and not any(map(_is_secret, schema.nodes(field))))
    ]
    if suspects:
        try:
            back = validator.json_decoder()(msgspec.json.encode(dumped))
            suspects = [name for name in suspects if getattr(back, name) != getattr(model, name)]
        except Exception:
            suspects = [] if any(losses.values()) else suspects
        changed = dict.fromkeys(suspects, "is changed by its serializer or validator")
        losses[type(model)] = changed | losses.get(type(model), {})
    for kind, lost in losses.items():
        if lost and _warned.setdefault(kind, lost) is lost:
            log.warning(
                "Handlers will not get %s as it was published: %s. If they need such a field, "
                "give it a plain type, or a serializer that its validator undoes.",
                kind.__qualname__,
                "; ".join(f"the field {name!r} {why}" for name, why in lost.items()),
            )


def _lost(schema: Schema, owner: SchemaNode) -> dict[str, str]:
    """The fields of a class that are never sent, and why."""
    lost = {}
    for name, field in ({} if _is_custom(owner) else fields(owner)).items():
        parts = schema.nodes(field, lambda node: _is_class(node) or _is_custom(node))
        if field.get("serialization_exclude"):
            lost[name] = "is excluded"
        elif any(map(_is_secret, parts)):
            lost[name] = "is a secret, and is sent masked"
    return lost


def _is_class(node: SchemaNode) -> bool:
    return node["type"] in ("model", "dataclass", "typed-dict") and "cls" in node


def _serializer(node: SchemaNode) -> str:
    """The full name of the function that writes this node, if one does."""
    function = node.get("serialization", {}).get("function")
    names = (getattr(function, name, "") for name in ("__module__", "__qualname__"))
    return "" if function is None else ".".join(map(str, names))


def _is_secret(node: SchemaNode) -> bool:
    return _MASKS(_serializer(node)) is not None


def _is_validator(node: SchemaNode) -> bool:
    """Whether the node is a validator of the application's, which may change what is read."""
    if not node["type"].startswith("function-"):
        return False
    return not str(getattr(node["function"]["function"], "__module__", "")).startswith("pydantic")


def _is_custom(node: SchemaNode) -> bool:
    """Whether the application decides how this node is written."""
    if node.get("config", {}).get("ser_json_temporal", "iso8601") != "iso8601":
        return True
    name = _serializer(node)
    built_in = name.startswith("pydantic.") and not name.endswith("get_secret_value")
    return "serialization_exclude_if" in node or bool(name and not built_in)
