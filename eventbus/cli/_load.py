"""Finds the bus that `MODULE:NAME` means, and calls its factory if it has one."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from difflib import get_close_matches
from importlib import import_module
from importlib.machinery import PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard

from eventbus._bus import Bus
from eventbus._clash import explain_clash
from eventbus._errors import BusError, ConfigError
from eventbus.cli import _common as cli

if TYPE_CHECKING:
    from eventbus.aio import AsyncBus


def new_runner() -> contextlib.closing[asyncio.Runner]:
    """A runner that makes its loop at first use, so after the program has set any loop policy."""
    return contextlib.closing(asyncio.Runner())


@contextlib.contextmanager
def loaded_quietly(target: str) -> Iterator[Bus | AsyncBus]:
    """Load a bus for a block, in which what the program prints goes to the standard error."""
    with contextlib.redirect_stdout(sys.stderr), new_runner() as runner:
        yield load_bus(target, runner)


def load_bus(target: str, runner: asyncio.Runner) -> Bus | AsyncBus:
    """The bus that `target` names, or that its factory returns. `runner` awaits an async factory.

    Raises `ConfigError` if the target is neither a bus nor a factory of one.
    """
    path, _, written = target.partition(":")
    module = path.removesuffix(".py").removeprefix("./").replace(os.sep, ".")
    if not all(module.split(".")):
        raise ConfigError(f"Name the bus as MODULE:NAME, such as shop.worker:bus, not {target!r}.")
    name = written.removesuffix("()") or "bus"
    if "(" in name:
        raise ConfigError(
            f"A factory is given no arguments, so {written!r} cannot be used. "
            "Write a function that makes this call, and name that."
        )
    members, label = vars(_import(module)), f"{module}:{name}"
    if name not in members:
        hint = _hint(name, members)
        raise ConfigError(f"{module!r} has no Bus, AsyncBus or factory named {name!r}. {hint}")
    found = members[name]
    if _is_bus(found):
        if written.endswith("()"):
            raise ConfigError(f"{label} is a bus, not a factory. Leave out the parentheses.")
        return found
    if not callable(found):
        raise ConfigError(
            f"{label} is {_describe(found)}, not a Bus, an AsyncBus or a function that returns "
            f"one. {_hint(name, members)}"
        )
    return _call_factory(label, found, runner)


def _import(module: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    # The command has imported the bus's `actors` already, which hides one in this folder.
    clash = explain_clash(PathFinder.find_spec("actors", [os.getcwd()]))
    if clash and module.partition(".")[0] == "actors":
        raise ConfigError(clash)
    try:
        return import_module(module)
    except (ImportError, AttributeError) as error:
        lacking = getattr(error.obj, "__name__", "") if hasattr(error, "obj") else error.name
        if clash and f"{lacking}.".startswith("actors."):
            raise ConfigError(clash) from None
        if not isinstance(error, ModuleNotFoundError) or not f"{module}.".startswith(f"{lacking}."):
            raise  # The module is there, and one of its own imports is not.
        raise ConfigError(f"There is no module {module!r} here, or among the installed.") from None


def _call_factory(
    label: str, factory: Callable[[], object], runner: asyncio.Runner
) -> Bus | AsyncBus:
    if required := _required_parameters(factory):
        raise ConfigError(
            f"{label} needs arguments ({', '.join(required)}), and a factory is given none. "
            "Give them defaults, or name a function that passes them."
        )
    try:
        with cli.provisional_log(logging.INFO):
            made = factory()
            if inspect.isawaitable(made):
                made = runner.run(_awaited(made))
    except Exception as error:
        traceback.print_exc()  # The command would show only the message of some kinds of error.
        kind = ConfigError if isinstance(error, ConfigError) else BusError
        raise kind(f"The factory {label} raised {type(error).__name__}.") from None
    if not _is_bus(made):
        raise ConfigError(
            f"{label} returned {_describe(made)}, not a Bus or an AsyncBus. "
            "End the factory with `return bus`."
        )
    return made


async def _awaited(awaitable: Awaitable[object]) -> object:
    return await awaitable


def _required_parameters(factory: Callable[..., object]) -> list[str]:
    try:
        # A decorator may supply the arguments of the function that it wraps.
        parameters = inspect.signature(factory, follow_wrapped=False).parameters.values()
    except ValueError:  # What is written in C may have no signature.
        return []
    named = (one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))
    return [one.name for one in named if one.default is one.empty]


def _is_bus(value: object) -> TypeGuard[Bus | AsyncBus]:
    aio = sys.modules.get("eventbus.aio")
    return isinstance(value, Bus if aio is None else (Bus, aio.AsyncBus))


def _describe(value: object) -> str:
    return "None" if value is None else f"an object of type {type(value).__name__}"


def _hint(name: str, members: dict[str, object]) -> str:
    """What the user may have meant by `name`."""
    if buses := [key for key, value in members.items() if _is_bus(value)]:
        return f"It has: {', '.join(buses)}."
    functions = [key for key, value in members.items() if inspect.isfunction(value)]
    if close := get_close_matches(name, functions, n=1):
        return f"Did you mean {close[0]!r}?"
    return "Make a bus at the top of the module, or name a function that returns one."
