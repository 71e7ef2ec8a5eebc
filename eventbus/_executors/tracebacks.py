"""Formats the traceback of a dead letter. This calls the exception's `__str__`, so no actor may."""

import traceback

from actors.headers import shortened


def formatted(error: BaseException) -> str | None:
    """An exception as Python prints it, with its causes and notes. None if that fails."""
    try:
        return shortened("".join(traceback.format_exception(error)).rstrip())
    except Exception:
        return None
