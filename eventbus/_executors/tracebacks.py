"""Formats the traceback of a dead letter. This calls the exception's `__str__`, so no actor may."""

import traceback
from types import TracebackType

from actors.headers import shortened

_MOST_CACHED = 128
_stacks: dict[tuple[object, ...], str] = {}
"""Formatted stacks, cached: each costs more than handling an event, and failures repeat."""


def formatted(error: BaseException) -> str | None:
    """An exception as Python prints it, with its causes and notes. None if that fails."""
    try:
        linked = error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup)
        if linked or error.__traceback__ is None:
            lines = traceback.format_exception(error)
        else:
            lines = [_stack(error.__traceback__), *traceback.format_exception_only(error)]
    except Exception:
        return None
    return shortened("".join(lines).rstrip())


def _stack(first: TracebackType) -> str:
    positions: list[object] = []
    entry: TracebackType | None = first
    while entry is not None:
        positions += (code := entry.tb_frame.f_code), code.co_filename, entry.tb_lasti
        entry = entry.tb_next
    if (text := _stacks.get(key := tuple(positions))) is None:
        if len(_stacks) >= _MOST_CACHED:
            _stacks.clear()
        frames = "".join(traceback.format_tb(first))
        text = _stacks[key] = shortened(f"Traceback (most recent call last):\n{frames}")
    return text
