"""Makes the decoders for a handler's type: pydantic's for its own types, and else msgspec's."""

import dataclasses
import sys
import types
import typing
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeAlias, get_args, get_origin

import msgspec
import pyrsistent

from eventbus._codecs._objects import is_model, pydantic_support
from eventbus._errors import ConfigError

Decode: TypeAlias = Callable[[Any], Any]
_Build: TypeAlias = Callable[[Any, str], Any]
"""Makes a value from data and its source: "json", "msgpack" or "python"."""

_UNIONS = (typing.Union, types.UnionType)
_PYDANTIC = ("pydantic", "pydantic_core", "annotated_types")
_STRUCT_OPTIONS = ("tag", "tag_field", "array_like", "forbid_unknown_fields")
_unpack = msgspec.msgpack.Decoder().decode


class Decoders(NamedTuple):
    """The functions that give the type that a handler wants, from each kind of body."""

    json: Decode
    msgpack: Decode
    parsed: Decode
    """Converts a value that was parsed from JSON."""
    convert: Decode
    """Converts any other value."""


class _Custom(type):
    """The type of the classes that stand for a part of an annotation that msgspec cannot decode.

    msgspec hands the data for such a class to its `dec_hook`.
    """

    build: _Build

    def __instancecheck__(cls, instance: object) -> bool:
        return True


def decoders_for(kind: Any) -> Decoders:
    """The decoders for a type, or for plain data if it is None. Raises `ConfigError`."""
    if kind is None:
        return Decoders(msgspec.json.Decoder().decode, _unpack, _identity, _identity)
    try:
        if is_model(kind) or _is_for_pydantic(kind):
            build, json = _validated(kind)
            return Decoders(
                json,
                lambda body: build(_unpack(body), "msgpack"),
                lambda value: build(value, "json"),
                lambda value: build(value, "python"),
            )
        adapted = _adapt(kind, {})
        return Decoders(
            msgspec.json.Decoder(adapted, dec_hook=_HOOKS["json"]).decode,
            msgspec.msgpack.Decoder(adapted, dec_hook=_HOOKS["msgpack"]).decode,
            partial(_convert, adapted, source="json"),
            lambda value: value if type(value) is kind else _convert(adapted, value, "python"),
        )
    except (TypeError, NameError) as error:
        cause = str(error).rstrip(".")
    raise ConfigError(f"Events cannot be decoded as {kind!r}: {cause}. Annotate another type.")


def _identity(value: object) -> object:
    return value


def _convert(kind: Any, value: object, source: str) -> Any:
    return msgspec.convert(value, kind, str_keys=source == "json", dec_hook=_HOOKS[source])


def _build(source: str, kind: Any, value: Any) -> object:
    """Make a pydantic or pyrsistent value from decoded data. This is msgspec's `dec_hook`."""
    if type(kind) is _Custom:
        return kind.build(value, source)
    if is_model(kind) and not (source == "python" and isinstance(value, kind)):
        return pydantic_support().validator_for(kind).from_value(value, source)
    kind = get_origin(kind) or kind
    if isinstance(value, kind):
        return value
    if issubclass(kind, pyrsistent.CheckedType):
        return kind.create(value)
    if kind.__module__.startswith("pyrsistent"):
        frozen = pyrsistent.freeze(value)
        if type(frozen).__name__.endswith(kind.__name__):
            return frozen
    raise TypeError(f"Expected `{kind.__name__}`, got `{type(value).__name__}`")


_HOOKS = {source: partial(_build, source) for source in ("json", "msgpack", "python")}


def _is_pydantic(kind: Any) -> bool:
    """Whether a type is pydantic's, or has one of pydantic's constraints or validators."""
    if get_origin(kind) is Annotated:
        return any(
            type(note).__module__.partition(".")[0] in _PYDANTIC
            or hasattr(note, "__get_pydantic_core_schema__")
            for note in kind.__metadata__
        )
    kind = get_origin(kind) or kind
    hooks = ("__get_pydantic_core_schema__", "__pydantic_validator__")
    return isinstance(kind, type) and any(hasattr(kind, hook) for hook in hooks)


def _is_for_pydantic(kind: Any) -> bool:
    """Whether pydantic must decode the whole type. msgspec's hook takes only a lone model."""
    if "pydantic" not in sys.modules:
        return False
    if not _is_choice(kind):
        return _is_pydantic(kind) and not is_model(kind)
    if any(map(_is_struct, get_args(kind))) or not any(map(_is_pydantic, _parts(kind, []))):
        return False
    try:
        msgspec.json.Decoder(kind)
    except TypeError:  # It takes no union of several classes, which pydantic's users write.
        return True
    return any(map(_is_pydantic, get_args(kind)))


def _is_choice(kind: Any) -> bool:
    """Whether a type is a union with at least two members other than None."""
    members = [one for one in get_args(kind) if one is not types.NoneType]
    return get_origin(kind) in _UNIONS and len(members) > 1


def _is_struct(kind: Any) -> bool:
    return hasattr(get_origin(kind) or kind, "__struct_fields__")


def _parts(kind: Any, seen: list[Any]) -> Iterator[Any]:
    """A type and all the types in it, but for those inside pydantic's."""
    if kind not in seen:
        seen.append(kind)
        yield kind
        if not _is_pydantic(kind):
            for part in (*_arguments(kind), *_fields(kind).values()):
                yield from _parts(part, seen)


def _arguments(kind: Any) -> tuple[Any, ...]:
    """The types that a generic type is given, or the one that an alias stands for."""
    if type(kind).__name__ == "TypeAliasType":
        return (kind.__value__,)
    if isinstance(kind, typing.NewType):
        return (kind.__supertype__,)
    return () if get_origin(kind) is typing.Literal else getattr(kind, "__args__", ())


def _fields(kind: Any) -> dict[str, Any]:
    """The types of the fields of a struct, a dataclass, a named tuple or a `TypedDict`."""
    if _is_struct(kind):
        return {field.name: field.type for field in msgspec.structs.fields(kind)}
    cls = get_origin(kind) or kind
    if dataclasses.is_dataclass(cls):
        names: Any = [field.name for field in dataclasses.fields(cls)]
    elif hasattr(cls, "__required_keys__"):
        names = cls.__annotations__
    elif not (names := getattr(cls, "_fields", None)):
        return {}
    hints = typing.get_type_hints(cls, include_extras=True)
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(kind), strict=False))
    return {name: _filled(hints.get(name, Any), given) for name in names}


def _filled(hint: Any, given: dict[Any, Any]) -> Any:
    """A field's type, with the types that its class was given in place of type variables."""
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    return hint[tuple(given.get(one, one) for one in variables)] if variables else hint


def _adapt(kind: Any, made: dict[Any, Any]) -> Any:
    """The type for msgspec to decode, in which it leaves pydantic's parts to its hook."""
    if "pydantic" not in sys.modules or not any(map(_is_for_pydantic, _parts(kind, []))):
        return kind
    origin, arguments = get_origin(kind), _arguments(kind)
    if _is_for_pydantic(kind):
        return _custom(_validated(kind)[0])
    if origin is Annotated:
        return Annotated[_adapt(arguments[0], made), *kind.__metadata__]
    if origin in (typing.Required, typing.NotRequired, typing.Final):
        return _adapt(arguments[0], made)
    if origin is not None and not _fields(kind) and not _is_choice(kind):
        generic: Any = typing.Union if origin in _UNIONS else origin
        return generic[tuple(_adapt(one, made) for one in arguments)]
    if kind not in made:  # It may hold itself, so it is noted before its parts are adapted.
        made[kind] = custom = _custom(_identity)
        custom.build = _records((kind,) if _fields(kind) else arguments, made)
    return made[kind]


def _custom(build: Any) -> _Custom:
    return _Custom("Custom", (), {"build": staticmethod(build)})


def _validated(kind: Any) -> tuple[_Build, Decode]:
    """The functions with which pydantic makes a value from data, and from a body of JSON."""
    try:
        validator = pydantic_support().Validator(kind)
    except TypeError:
        if get_origin(kind) is not Annotated:
            raise
    else:
        return validator.from_value, validator.json_decoder()
    # The annotation constrains a type that only msgspec knows, such as a list of structs.
    inner = _adapt(kind.__origin__, {})
    check = pydantic_support().Validator(Annotated[Any, *kind.__metadata__]).from_value

    def build(value: object, source: str) -> Any:
        return check(_convert(inner, value, source), "python")

    return build, lambda body: build(msgspec.json.decode(body), "json")


def _records(members: tuple[Any, ...], made: dict[Any, Any]) -> _Build:
    """A builder for a union of these types. Each that has fields is decoded through a struct."""
    theirs = [one for one in members if _is_pydantic(one)]
    ours = [one for one in members if one not in theirs]
    validate = _validated(typing.Union[*theirs])[0] if theirs else None
    if validate is not None and not ours:
        return validate
    structs = {_struct_like(one, made): get_origin(one) or one for one in ours if _fields(one)}
    union: Any = typing.Union[*structs, *(_adapt(one, made) for one in ours if not _fields(one))]
    msgspec.json.Decoder(union)  # It raises now if msgspec does not support a part.

    def build(value: object, source: str) -> Any:
        if type(value) in structs.values():
            return value
        try:
            found = _convert(union, value, source)
        except msgspec.ValidationError:
            if validate is None:
                raise
            return validate(value, source)
        if (cls := structs.get(type(found))) is None:
            return found
        given = {k: v for k, v in msgspec.structs.asdict(found).items() if v is not msgspec.UNSET}
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        late = {f.name: given.pop(f.name) for f in fields if not f.init and f.name in given}
        record = cls(**given)
        for name, part in late.items():
            object.__setattr__(record, name, part)
        return record

    return build


def _struct_like(kind: Any, made: dict[Any, Any]) -> Any:
    """A struct that takes the same data. It leaves the defaults to the constructor of `kind`."""
    cls, hints = get_origin(kind) or kind, _fields(kind)
    options: dict[str, Any] = {"array_like": issubclass(cls, tuple)}
    if _is_struct(cls):
        options = {name: getattr(cls.__struct_config__, name) for name in _STRUCT_OPTIONS}
        options["rename"] = dict(zip(hints, cls.__struct_encode_fields__, strict=True))
    required = getattr(cls, "__required_keys__", ())
    fields = [
        (name, _adapt(hint, made), msgspec.NODEFAULT if name in required else msgspec.UNSET)
        for name, hint in hints.items()
    ]
    return msgspec.defstruct(cls.__name__, fields, kw_only=True, **options)
