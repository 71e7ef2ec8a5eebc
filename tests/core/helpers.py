"""Reaches a bus's actors as any code in the process could, and runs programs of their own."""

import contextlib
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pykka

from tests.support import wait_until

LONG = 30
ROOT = Path(__file__).parents[2]


def actors(kind):
    return pykka.ActorRegistry.get_by_class_name(kind)


def end(kind, how="crash"):
    """End the newest actor of a class, and wait until it is gone."""
    ref = wait_until(lambda: actors(kind), LONG)[-1]
    if how == "crash":
        ref.tell("garbage")
    else:
        with contextlib.suppress(pykka.ActorDeadError):
            ref.stop(block=False)
    wait_until(lambda: not ref.is_alive(), LONG)


def in_background(call, *arguments):
    """Returns a function that gives what the call returned or raised."""
    results = []

    def run():
        try:
            results.append(call(*arguments))
        except Exception as error:
            results.append(error)

    threading.Thread(target=run, daemon=True).start()
    return lambda: wait_until(lambda: results, LONG)[0]


@contextlib.contextmanager
def program(text, *arguments):
    """A Python program with `sys`, `os`, `time`, `threading`, `eventbus` and `Bus` at hand."""
    head = (
        "import os, signal, sys, threading, time, eventbus\n"
        "from eventbus import Bus\n"
        # A shell's background job inherits an ignored SIGINT.
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    )
    command = [sys.executable, "-u", "-c", head + textwrap.dedent(text), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, cwd=ROOT, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def output(text, *arguments):
    """The lines that a program prints. It must end well."""
    with program(text, *arguments) as child:
        out, err = child.communicate(timeout=3 * LONG)
    assert child.returncode == 0 and "Traceback" not in err, out + err
    return out.splitlines()
