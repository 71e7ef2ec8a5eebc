"""Says when a call of an `AsyncBus` is dropped unawaited. The only use of this private hook.

Python's own `RuntimeWarning` comes once for a line, reaches no log, and names no cure. The calls
must stay `async def`, since frameworks ask `iscoroutinefunction`, so nothing of ours runs at the
call. What does run is `warnings._warn_unawaited_coroutine`, which Python 3.11 to 3.14 look up each
time that such a coroutine is collected. Without it, only Python's warning is left.
"""

import warnings
from collections.abc import Callable
from types import CoroutineType
from typing import Any

_HOOK = "_warn_unawaited_coroutine"


def watch(functions: list[Callable[..., Any]], dropped: Callable[[Any, str], None]) -> None:
    """Call `dropped(self, name)` whenever a coroutine of one of these methods is never awaited."""
    codes = {function.__code__ for function in functions}
    if (usual := getattr(warnings, _HOOK, None)) is None:
        return

    def hook(coroutine: "CoroutineType[Any, Any, Any]") -> None:
        if coroutine.cr_code in codes and coroutine.cr_frame is not None:
            dropped(coroutine.cr_frame.f_locals["self"], coroutine.__name__)
        usual(coroutine)

    setattr(warnings, _HOOK, hook)
