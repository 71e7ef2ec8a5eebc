"""Makes the schemas of types with msgspec's and pydantic's generators, in AsyncAPI's dialect.

Both write JSON Schema 2020-12, and AsyncAPI's schemas are draft 7.
"""

import dataclasses
import itertools
import json
import logging
import re
import sys
from typing import Any, Literal, TypeAlias, get_args

import msgspec

from eventbus._codecs import _typed

log = logging.getLogger("eventbus")

Json: TypeAlias = dict[str, Any]
Mode: TypeAlias = Literal["validation", "serialization"]
"""Whether a schema is of what is read, or of what is written. They can differ in pydantic."""

_LOCAL, _SHARED = "#/$defs/", "#/components/schemas/"
_HOLD_SCHEMAS = {"items", "prefixItems", "contains", "additionalProperties", "propertyNames"}
_HOLD_SCHEMAS |= {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"}
_NAME_SCHEMAS = {"properties", "patternProperties"}


def identifier(text: str) -> str:
    """The text, with only the characters that AsyncAPI allows in the name of a component."""
    return re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII) or "_"


class SchemaCatalog:
    """The named schemas of one document."""

    def __init__(self) -> None:
        self.components: dict[str, Json] = {}
        self._made: dict[tuple[int, Mode], tuple[object, Json]] = {}
        """Each type and its schema, by the type's id, as it may not be hashable. Keeping the type
        keeps its id from being used again."""

    def of(self, kind: Any, mode: Mode) -> Json:
        """A type's schema, which refers to `components`. A type with none allows anything."""
        if (id(kind), mode) not in self._made:
            self._made[id(kind), mode] = kind, self._make(kind, mode)
        return self._made[id(kind), mode][1]

    def _make(self, kind: Any, mode: Mode) -> Json:
        def hook(part: type) -> Json:
            known = _typed._is_pydantic(part)
            return self.of(part, mode) if known else {"title": part.__name__}

        try:
            return self._share(
                _by_pydantic(kind, mode) or msgspec.json.schema(kind, schema_hook=hook)
            )
        except Exception as error:  # It may come from the application's own code.
            if _typed._is_choice(kind):  # msgspec takes only the unions that it could decode.
                return {"anyOf": [self.of(one, mode) for one in get_args(kind)]}
            log.warning("AsyncAPI has no schema for %r, and allows any value: %s", kind, error)
            return {"description": "No schema can be made for this type."}

    def _share(self, schema: Json) -> Json:
        """Move a schema's definitions to `components`, numbering them if a name is taken."""
        definitions = schema.pop("$defs", {})
        for number in itertools.count(1):
            suffix = f"_{number}" if number > 1 else ""
            named = {identifier(n) + suffix: _draft7(d, suffix) for n, d in definitions.items()}
            if all(self.components.get(name, own) == own for name, own in named.items()):
                break
        self.components |= named
        shared: Json = _draft7(schema, suffix)
        return shared


def _by_pydantic(kind: Any, mode: Mode) -> Json | None:
    """pydantic's schema, if the type has parts of pydantic's and pydantic knows all the others."""
    if "pydantic" not in sys.modules or not any(map(_typed._is_pydantic, _typed._parts(kind, []))):
        return None
    import pydantic
    from pydantic.json_schema import GenerateJsonSchema

    class LenientGenerator(GenerateJsonSchema):
        def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> Json:
            return {}

    try:  # As the items of a list, a class is a definition with a name, as it is for msgspec.
        adapter = pydantic.TypeAdapter(list[kind])
    except pydantic.PydanticUserError:
        return None
    # It is msgspec that writes a dataclass, and that knows no aliases.
    by_alias = mode == "validation" or not dataclasses.is_dataclass(kind)
    listed = adapter.json_schema(by_alias=by_alias, mode=mode, schema_generator=LenientGenerator)
    return {**listed["items"], "$defs": listed.get("$defs", {})}


def _draft7(schema: Any, suffix: str) -> Any:
    """A schema or a list of them in draft 7, with references to `components`."""
    if isinstance(schema, list):
        return [_draft7(one, suffix) for one in schema]
    if not isinstance(schema, dict):
        return schema
    made: Json = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            made[keyword] = _draft7(value, suffix)
        elif keyword in _NAME_SCHEMAS:
            made[keyword] = {name: _draft7(one, suffix) for name, one in value.items()}
        # In AsyncAPI a discriminator is about inheritance. The tags tell the choices apart anyway.
        elif keyword != "discriminator" and _is_json(value):
            made[keyword] = value
    if "prefixItems" in made:
        made |= {"additionalItems": made.get("items", True), "items": made.pop("prefixItems")}
    if made.get("$ref", "").startswith(_LOCAL):
        made["$ref"] = _SHARED + identifier(made["$ref"].removeprefix(_LOCAL)) + suffix
    if "$ref" in made and len(made) > 1:  # Draft 7 ignores what stands beside a reference.
        made["allOf"] = [{"$ref": made.pop("$ref")}, *made.get("allOf", ())]
    return made


def _is_json(value: object) -> bool:
    """Whether a value can be written as JSON. A default of infinity, for one, cannot."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True
