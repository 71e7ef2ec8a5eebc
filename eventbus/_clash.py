"""Explains the import error that comes when the application has its own module named `actors`.

Importing this module tries to import the bus's `actors`, so `eventbus` imports it first.
"""

import os
import sys
from importlib.machinery import ModuleSpec


def explain_clash(spec: ModuleSpec | None) -> str | None:
    """The error message, if `spec` is a module named `actors` that is not the bus's."""
    if spec is None:
        return None
    folders = list(spec.submodule_search_locations or ())
    if any(os.path.exists(os.path.join(one, "supervision", "_pykka.py")) for one in folders):
        return None
    return (
        f"{spec.origin or ', '.join(folders)} clashes with the package 'actors', which is part of "
        "eventbus: Python can import only one module of that name. Rename yours, or move it into "
        "a package."
    )


try:
    import actors.supervision._pykka  # noqa: F401
except Exception as error:
    from importlib.util import find_spec

    # A module put in `sys.modules` by hand may have no spec, and a failed import leaves no entry.
    loaded = sys.modules.get("actors")
    if problem := explain_clash(loaded.__spec__ if loaded else find_spec("actors")):
        raise ImportError(problem, name="actors") from error
    raise
