"""The annotations of all public names resolve at run time."""

import functools
import importlib
import inspect
import subprocess
import sys
import typing

import pytest

from eventbus import Bus, Telemetry
from eventbus._status import PartStatus

MODULES = ["eventbus", "eventbus.aio", "eventbus.testing", "actors.supervision"]


def public():
    yield "PartStatus", PartStatus
    for module in map(importlib.import_module, MODULES):
        yield module.__name__, module
        yield from ((name, getattr(module, name)) for name in module.__all__)


def functions_of(kind):
    """Its methods and properties, inherited ones included."""
    for name, member in (item for base in kind.__mro__ for item in vars(base).items()):
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, functools.cached_property):
            member = member.func
        member = inspect.unwrap(getattr(member, "__func__", member))
        if name == "__new__" and issubclass(kind, tuple):
            continue  # Python generates it, with no module to resolve names in.
        if inspect.isfunction(member) and (name.endswith("__") or not name.startswith("_")):
            yield member
            yield from typing.get_overloads(member)


@pytest.mark.parametrize("named", list(public()), ids=lambda named: named[0])
def test_annotations_resolve(named):
    value = named[1]
    for one in [value, *(functions_of(value) if isinstance(value, type) else ())]:
        hints = typing.get_type_hints(one)
        assert not [hint for hint in hints.values() if isinstance(hint, str)]
        if callable(one):
            try:
                plain = inspect.signature(one)
            except ValueError:  # As for any exception with no constructor of its own.
                assert issubclass(one, BaseException)
            else:
                evaluated = inspect.signature(one, eval_str=True)
                assert list(evaluated.parameters) == list(plain.parameters)


def test_they_resolve_to_the_real_classes():
    from opentelemetry.trace import TracerProvider
    from reactivex import Observable

    assert typing.get_type_hints(Telemetry)["tracer_provider"] == TracerProvider | None
    assert typing.get_origin(typing.get_type_hints(Bus.observable)["return"]) is Observable


def test_that_costs_no_import_and_needs_no_extra():
    code = """
import sys, typing, eventbus
assert not {"opentelemetry", "reactivex", "ssl"} & sys.modules.keys()
sys.modules["reactivex"] = None
print(typing.get_type_hints(eventbus.Bus.observable)["return"].__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Observable\n"
