"""The monotonic clock of the actors and the bus, which runs on while a test has frozen time.

freezegun replaces `time.monotonic`, and each global variable that holds it. A second instance of
the module `time` has a function of its own for the same clock, which is as fast and is left alone.
The wall clock stays the application's, except where it times a wait.
"""

from collections.abc import Callable
from importlib.machinery import BuiltinImporter, ModuleSpec
from importlib.util import module_from_spec

_time = module_from_spec(ModuleSpec("time", BuiltinImporter))  # type: ignore[arg-type]
monotonic: Callable[[], float] = _time.monotonic
wall_time: Callable[[], float] = _time.time
