"""Turns what was written for a pydantic type into what its validators take.

pydantic does not read all that it writes: a field may have one name for writing and another for
reading, and computed fields are written too. Outside a model it is msgspec that writes, with no
aliases and with bytes as base64. The type's core schema says where each of these applies.
"""

import contextlib
import json
from base64 import b64decode
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias

import msgspec
from pydantic_core import SchemaValidator, ValidationError, core_schema
from pyrsistent import CheckedType

SchemaNode: TypeAlias = dict[str, Any]
_Path: TypeAlias = list[Any]
_Restored: TypeAlias = tuple[Any, int]
"""A value, and how many of its parts do not fit the schema."""

_INNER = ("schema", "lax_schema", "json_schema", "arguments_schema")
_CHILDREN = (*_INNER, "items_schema", "values_schema", "fields", "choices", "steps")
_SCALARS = {"str": (str,), "int": (int,), "float": (int, float), "bool": (bool,)}
_FUNCTIONS = ("function-before", "function-wrap")
_ABSENT: Any = object()


class _Scope(NamedTuple):
    """The context in which one part of a value is restored."""

    unions: dict[tuple[int, int], _Restored]
    """Results by node and value, without which nested unions would take exponential time."""
    config: SchemaNode
    in_model: bool = False
    in_union: bool = False


class Schema:
    """The core schema of one type. Thread-safe."""

    def __init__(self, root: SchemaNode) -> None:
        self.root = root
        self._definitions = {node["ref"]: node for node in root.get("definitions", ())}
        self._validators: dict[int, SchemaValidator] = {}
        self.symmetric = not any(map(_is_asymmetric, self.nodes(root))) and not any(
            node["type"] == "bytes"
            or "validation_alias" in node
            or _encoder(node)
            or _is_struct_or_record(node)
            for node in self.nodes(root, lambda node: node["type"] == "model")
        )
        """Whether all that is written can be validated as it is."""

    def nodes(
        self, top: SchemaNode, is_last: Callable[[SchemaNode], object] | None = None
    ) -> Iterator[SchemaNode]:
        """A node and its descendants, without descending from a node for which `is_last` holds."""
        waiting, seen = [top], set()
        while waiting:
            if id(node := waiting.pop()) not in seen:
                seen.add(id(node))
                yield node
                if is_last is None or not is_last(node):
                    waiting += self._children(node)

    def restore(self, value: object) -> object:
        """The value as the validators take it. What other clients write for them stays as it is."""
        return self._restore(self.root, value, _Scope({}, {}))[0]

    def _children(self, node: SchemaNode, keys: tuple[str, ...] = _CHILDREN) -> list[SchemaNode]:
        children = [self._definitions[node["schema_ref"]]] if "schema_ref" in node else []
        for key in filter(node.get, keys):
            found = node[key]
            if key == "fields" and node["type"] == "dataclass":
                continue  # These are only names.
            if isinstance(found, dict):
                found = found.values() if key in ("fields", "choices") else [found]
            # A union's member may have a label, and a parameter has no type.
            members = (one[0] if isinstance(one, tuple) else one for one in found)
            children += (one if "type" in one else one["schema"] for one in members)
        return children

    def _restore(self, node: SchemaNode, value: Any, scope: _Scope) -> _Restored:
        kind = node["type"]
        if kind in _SCALARS:
            return value, type(value) not in _SCALARS[kind]
        if kind == "literal":
            return value, all(value != getattr(one, "value", one) for one in node["expected"])
        if value is None and kind == "nullable":
            return value, 0
        if kind in ("model", "dataclass"):
            return self._instance(node, value, scope)
        if kind in ("model-fields", "dataclass-args", "typed-dict"):
            return self._record(node, value, scope) if type(value) is dict else (value, 1)
        if kind in ("union", "tagged-union"):
            return self._union(node, value, scope)
        if kind == "bytes":
            return _bytes(value, scope), 0
        if _is_struct_or_record(node) and type(value) in (dict, list):
            cls = node["cls"]
            return cls.create(value) if issubclass(cls, CheckedType) else _to_struct(value, cls), 0
        if kind == "json":
            inner = node.get("schema", {"type": "any"})
            if _is_json_text(value, of_str=inner["type"] == "str"):
                return value, 0
            return json.dumps(self._restore(inner, value, scope._replace(in_union=False))[0]), 0
        if not scope.in_model and (encode := _encoder(node)) and isinstance(value, str | bytes):
            return encode(value if encode.__name__ == "encode_str" else _bytes(value, scope)), 0
        if "values_schema" in node:
            if type(value) is not dict:
                return value, 1
            values, mismatches = self._each([node["values_schema"]], value.values(), scope)
            return dict(zip(value, values, strict=True)), mismatches
        if kind in ("arguments", "named-tuple") or "items_schema" in node:
            items = self._children(node)
            return self._each(items, value, scope) if items and type(value) is list else (value, 1)
        inner = self._children(node, (*_INNER, "steps"))
        restored, mismatches = self._restore(inner[0], value, scope) if inner else (value, 0)
        # The application's function may take any shape, and make it fit.
        return restored, 0 if kind in _FUNCTIONS and restored == value else mismatches

    def _each(self, nodes: list[SchemaNode], values: Any, scope: _Scope) -> _Restored:
        pairs = zip(chain(nodes, repeat(nodes[-1])), values, strict=False)
        found = [self._restore(node, value, scope) for node, value in pairs]
        return [value for value, _ in found], sum(mismatches for _, mismatches in found)

    def _union(self, node: SchemaNode, value: Any, scope: _Scope) -> _Restored:
        """Restore a value for the member of a union that it fits best."""
        if (key := (id(node), id(value))) not in scope.unions:
            inner = scope._replace(in_union=scope.in_union or node["type"] == "union")
            found = [self._restore(member, value, inner) for member in self._children(node)]
            scope.unions[key] = min(found, key=lambda one: (one[1], one[0] != value))
        return scope.unions[key]

    def _instance(self, node: SchemaNode, value: Any, scope: _Scope) -> _Restored:
        """The input for a model or a dataclass, or the instance where no input would give it."""
        in_model = scope.in_model or node["type"] == "model"
        scope = _Scope(scope.unions, node.get("config", scope.config), in_model, scope.in_union)
        restored, mismatches = self._restore(node["schema"], value, scope)
        late = {}
        if node["type"] == "dataclass" and type(value) is dict:
            for name, field in fields(node).items():
                if field.get("init") is False and (key := _written(name, field, scope)) in value:
                    late[name] = field["schema"], value[key]
        # Once it has other keys, the value might be taken for another member of its union.
        if not late and not (scope.in_union and restored != value):
            return restored, mismatches
        try:
            instance = self._validate(node, restored)
            for name, (part, given) in late.items():
                given = self._validate(part, self._restore(part, given, scope)[0])
                object.__setattr__(instance, name, given)
        except ValidationError:
            if not scope.in_union:
                raise
            return restored, mismatches + 1
        return instance, mismatches

    def _validate(self, node: SchemaNode, value: object) -> Any:
        if id(node) not in self._validators:
            whole = core_schema.definitions_schema(node, list(self._definitions.values()))
            self._validators[id(node)] = SchemaValidator(whole)
        validator = self._validators[id(node)]
        return validate_as_json(validator.validate_json, validator.validate_python, value)

    def _record(self, node: SchemaNode, value: dict[Any, Any], scope: _Scope) -> _Restored:
        """Put the value of each field where the field looks for it."""
        scope = scope._replace(config=node.get("config", scope.config))
        found = [
            (field, _written(name, field, scope), _paths(name, field, scope.config))
            for name, field in fields(node).items()
        ]
        read = {path[0] for field, _, paths in found if field.get("init", True) for path in paths}
        written = {key for _, key, _ in found if key is not None}
        if scope.in_model:
            written |= {f.get("alias", f["property_name"]) for f in node.get("computed_fields", ())}
        # A key that one field writes and another reads is the writer's only if no key is missing.
        ours = written if written <= value.keys() else written - read
        # Another client's data shows by a key that is only read, or by a path below a field's own.
        below = (path for _, key, paths in found for path in paths if path[1:] and path[0] == key)
        if value.keys() & (read - written) or any(_at(value, one) is not _ABSENT for one in below):
            ours -= {key for _, key, _ in found}
        theirs = {key: part for key, part in value.items() if key not in ours}
        extra = node.get("extra_behavior") or scope.config.get("extra_fields_behavior")
        # Keys that do no harm stay, since a validator of the whole model may look for them.
        dropped = ours if extra in ("allow", "forbid") else ours & read
        restored = {key: part for key, part in value.items() if key not in dropped}
        mismatches = len(value.keys() - written - read)
        # Lists are made so long that no index from the start meets one from the end.
        steps = (step for _, _, paths in found for step in paths[0] if isinstance(step, int))
        length = 2 * max(map(abs, steps), default=0) + 1
        for field, key, paths in found:
            path = next((path for path in paths if _at(theirs, path) is not _ABSENT), None)
            if path is not None:
                part = _at(theirs, path)
            elif key in ours and key in value:
                # It keeps its key if it can, unless one that is tried earlier is in use.
                free = (path for path in paths if path == [key] or path[0] in written)
                path, part = [key] if next(free, None) == [key] else paths[0], value[key]
            else:
                mismatches += key is not None
                continue
            if field.get("init", True):
                part, more = self._restore(field["schema"], part, scope)
                restored, mismatches = _put(restored, path, part, length), mismatches + more
        return restored, mismatches


def validate_as_json(text: Callable[[str], Any], python: Callable[..., Any], value: object) -> Any:
    """Validate by the rules for JSON, under which a strict type takes a date as text."""
    try:
        dumped = json.dumps(value)
    except TypeError:  # It holds bytes or instances.
        return python(value, strict=False)
    return text(dumped)


def fields(node: SchemaNode) -> dict[str, SchemaNode]:
    """The fields of a model, a dataclass or a `TypedDict`, by name."""
    if node.get("root_model"):
        return {"root": {"type": "model-field", "schema": node["schema"]}}
    while "schema" in node:
        node = node["schema"]
    found = node.get("fields", {})
    return found if isinstance(found, dict) else {field["name"]: field for field in found}


def _is_asymmetric(node: SchemaNode) -> bool:
    config = node.get("config", {})
    if node["type"] == "json" or node.get("computed_fields") or node.get("init") is False:
        return True
    if config.get("ser_json_bytes", "utf8") != config.get("val_json_bytes", "utf8"):
        return True
    return node["type"] in ("model", "dataclass", "typed-dict") and any(
        _paths(name, field, config)[0] != [field.get("serialization_alias", name)]
        for name, field in fields(node).items()
    )


def _written(name: str, field: SchemaNode, scope: _Scope) -> str | None:
    """The key under which a field is written, if it is."""
    if not scope.in_model:
        return name
    return None if field.get("serialization_exclude") else field.get("serialization_alias", name)


def _paths(name: str, field: SchemaNode, config: SchemaNode) -> list[_Path]:
    """Where a field looks for its value, in order."""
    alias = field.get("validation_alias")
    if alias is None or config.get("validate_by_alias") is False:
        return [[name]]
    paths = [[alias]] if isinstance(alias, str) else alias if type(alias[0]) is list else [alias]
    by_name = config.get("validate_by_name") or config.get("populate_by_name")
    return [*paths, [name]] if by_name else paths


def _at(value: Any, path: _Path) -> Any:
    try:
        for step in path:
            value = value[step] if type(value) in (dict, list) else _ABSENT
    except (LookupError, TypeError):
        return _ABSENT
    return value


def _put(into: Any, path: _Path, part: object, length: int) -> Any:
    """A copy of `into` with `part` at the path. A list that has to be made has this `length`."""
    if not path:
        return part
    step, old = path[0], _at(into, path[:1])
    if old is part and len(path) == 1:
        return into
    if isinstance(step, int) and old is _ABSENT:
        into = [None] * length
    else:
        into = into.copy() if type(into) is dict or old is not _ABSENT else {}
    into[step] = _put(old, path[1:], part, length)
    return into


def _bytes(value: object, scope: _Scope) -> object:
    """Decode a text to the bytes that were written, where pydantic would decode it differently."""
    written = scope.config.get("ser_json_bytes", "utf8") if scope.in_model else "base64"
    if isinstance(value, str) and written not in ("utf8", scope.config.get("val_json_bytes")):
        decode = bytes.fromhex if written == "hex" else _from_base64
        with contextlib.suppress(ValueError):
            return decode(value)
    return value


_from_base64 = partial(b64decode, altchars=b"-_", validate=True)
_to_struct = partial(msgspec.convert, str_keys=True)


def _is_struct_or_record(node: SchemaNode) -> bool:
    """Whether a node is a struct or a pyrsistent record, which pydantic takes only ready-made."""
    cls = node.get("cls")
    made = msgspec.Struct, CheckedType
    return node["type"] == "is-instance" and isinstance(cls, type) and issubclass(cls, made)


def _encoder(node: SchemaNode) -> Callable[[Any], object] | None:
    """For a type such as `Base64Str`, the function that turns a value back into its input."""
    function = node.get("serialization", {}).get("function")
    return function if hasattr(getattr(function, "__self__", None), "encoder") else None


def _is_json_text(value: object, *, of_str: bool) -> bool:
    try:
        return isinstance(value, str | bytes) and (type(json.loads(value)) is str or not of_str)
    except ValueError:
        return False
