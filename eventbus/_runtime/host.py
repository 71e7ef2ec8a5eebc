"""Adapts the bus to its host: Windows, uWSGI, gunicorn with gevent, and `multiprocessing`."""

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from actors.health import HealthRegistry
from actors.promise import Deadline
from actors.supervision._threads import uses_greenlets
from eventbus._errors import ConfigError

log = logging.getLogger("eventbus")

_QUIESCE_TIMEOUT, _LAST_TURNS = 2.0, 0.1
PATCHED_LATE = (
    "gevent patched the process after the bus had started, so its threads cannot wake each other. "
    "Call gevent.monkey.patch_all() before start()."
)


def needs_unix(feature: str, instead: str) -> list[str]:
    """On Windows, the problem that a feature does not work there; elsewhere, no problem."""
    return [f"{feature} does not work on Windows. {instead}"] if sys.platform == "win32" else []


def prepare_threads() -> None:
    """Before a start, see that the threads of the bus will run. Raises `ConfigError`."""
    if not getattr(sys.modules.get("uwsgi"), "has_threads", True):
        raise ConfigError("uWSGI runs no threads, and the bus needs some. Add --enable-threads.")
    if _is_about_to_be_patched():
        sys.modules["gevent.monkey"].patch_all()


def quiesce_if_uwsgi_will_fork(health: HealthRegistry) -> None:
    """After a start in uWSGI's master, warn, and let the actors come to rest.

    A worker hangs for good if another thread has the GIL as uWSGI forks.
    """
    masterpid = getattr(sys.modules.get("uwsgi"), "masterpid", None)
    if masterpid is not None and masterpid() == os.getpid():
        log.warning(
            "The bus is starting in uWSGI's master, so its workers cannot use it, and may hang. "
            "Start it with uwsgidecorators.postfork, or pass --lazy-apps."
        )
        keys = list(health.components)
        health.wait_until(
            lambda: not any(map(health.is_starting, keys)), Deadline(_QUIESCE_TIMEOUT)
        )
        time.sleep(_LAST_TURNS)


def at_multiprocessing_exit(callback: Callable[[], object]) -> Callable[[], object]:
    """Call back as a `multiprocessing` child ends, which before Python 3.13 may skip `atexit`.

    Returns a function that cancels it.
    """

    def ending() -> None:
        # This comes before other threads are joined, and those may still use the bus.
        if all(one.daemon or one is threading.current_thread() for one in threading.enumerate()):
            callback()

    util = sys.modules.get("multiprocessing.util")
    if util is None or util.process.parent_process() is None:
        return lambda: None
    cancel: Callable[[], object] = util.Finalize(None, ending, exitpriority=100).cancel
    return cancel


def _is_about_to_be_patched() -> bool:
    """Whether this is gunicorn's `post_fork` hook, in a worker that calls `patch_all` next."""
    module = sys.modules.get("gunicorn.workers.ggevent")
    if module is None or uses_greenlets():
        return False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "spawn_worker" and frame.f_locals.get("pid") == 0:
            kind = type(frame.f_locals.get("worker"))
            return getattr(kind, "patch", None) is module.GeventWorker.patch
    return False
