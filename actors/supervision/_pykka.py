"""Every use of pykka's private hooks.

Stock pykka stops all actors in the process on a bare `BaseException`, reports no failed start, and
raises on a tell to the dead. `Base` keeps its refs, registry, futures and proxies, and leaves the
loop to a subclass.
"""

import itertools
import threading
from collections.abc import Iterable
from types import TracebackType
from typing import Any

import pykka
from pykka import _actor, _ref
from pykka._envelope import Envelope
from pykka.messages import _ActorStop

from actors.supervision._fork import after_fork, check_fork
from actors.supervision._mailbox import Mailbox

__all__ = ["Base", "Envelope", "Ref"]

_serials = itertools.count(1)

# The annotations that our public classes inherit name what pykka imports only for type checkers.
vars(_actor).update(Future=pykka.Future, TracebackType=TracebackType)
vars(_ref).update(ActorInbox=_actor.ActorInbox, Event=threading.Event, Future=pykka.Future)


class Ref(pykka.ActorRef[Any]):
    """A `pykka.ActorRef` whose `tell` to a stopped actor does nothing."""

    actor_inbox: Mailbox  # type: ignore[assignment]
    _serial = 0
    """A number that rises along pykka's registry; 0 unless `Base._register` added this ref."""

    def tell(self, message: Any) -> None:
        """Send a message. Never blocks or raises."""
        if not self.actor_stopped.is_set():
            self.actor_inbox.put(Envelope(message))


class Base(pykka.ThreadingActor):
    """A pykka actor on a `Mailbox`, whose thread `_launch` starts."""

    use_daemon_thread = True
    actor_inbox: Mailbox  # type: ignore[assignment] # Its `get` would serve only pykka's own loop.

    def __init__(self) -> None:
        check_fork()  # Or a later check would take this actor for one of the parent's.
        super().__init__()
        self.ref = self._actor_ref = Ref(self)

    @staticmethod
    def _create_actor_inbox() -> Any:
        return Mailbox()

    def _start_actor_loop(self) -> None:
        self._launch()

    def _launch(self) -> None:
        raise NotImplementedError

    def _register(self) -> None:
        with pykka.ActorRegistry._actor_refs_lock:
            self.ref._serial = next(_serials)
            # `register` would log, and so run a log handler under the lock.
            pykka.ActorRegistry._actor_refs.append(self.ref)

    def _retire(self) -> None:
        """Leave the registry, and take no more messages."""
        with pykka.ActorRegistry._actor_refs_lock:
            refs = pykka.ActorRegistry._actor_refs
            if (at := _find(refs, self.ref._serial)) is not None:
                del refs[at]
            else:
                pykka.ActorRegistry.unregister(self.ref)
        self.actor_stopped.set()

    def _close_inbox(self, unread: Iterable[Envelope[Any]] = ()) -> None:
        """Turn away what waits, and any `ask` that saw the actor alive and has yet to arrive."""
        for envelope in unread:
            _refuse(envelope, str(self))
        _refuse_all(self.actor_inbox, str(self))

    def _sift_inbox(self, unread: Iterable[Any] = ()) -> list[Any]:
        """Turn away what was sent through a `Ref`. Returns what was put straight in the mailbox."""
        items = [*unread, *self.actor_inbox.take()]
        for item in items:
            if type(item) is Envelope:
                _refuse(item, str(self))
        return [item for item in items if type(item) is not Envelope]

    def _serve(self, envelope: Envelope[Any]) -> bool:
        """Handle one message. Returns False if it asks the actor to stop."""
        message, reply_to = envelope.message, envelope.reply_to
        if type(message) is _ActorStop:
            return False
        if reply_to is None:
            self._handle_receive(message)
            return True
        try:
            reply_to.set(self._handle_receive(message))
        except Exception:
            reply_to.set_exception()
        except BaseException:
            _refuse(envelope, str(self))
            raise
        return True


def _refuse(envelope: Envelope[Any], actor: str) -> None:
    if envelope.reply_to is None:
        return
    if type(envelope.message) is _ActorStop:
        envelope.reply_to.set(None)
    else:
        error = pykka.ActorDeadError(f"{actor} stopped before it handled the message")
        envelope.reply_to.set_exception((type(error), error, None))


def _refuse_all(inbox: Mailbox, actor: str) -> None:
    inbox.wait(0)
    for envelope in inbox.take():
        _refuse(envelope, actor)
    inbox.hibernate(lambda: _refuse_all(inbox, actor))


def _find(refs: list[pykka.ActorRef[Any]], serial: int) -> int | None:
    """Bisect the registry, stepping over others' actors.

    pykka scans it for each actor that stops, which is quadratic for a large tree.
    """
    low, high = 0, len(refs) if serial else 0
    while low < high:
        middle = at = (low + high) // 2
        while at < high and not getattr(refs[at], "_serial", 0):
            at += 1
        found = getattr(refs[at], "_serial", 0) if at < high else None
        if found == serial:
            return at
        if found is None or found > serial:
            high = middle
        else:
            low = at + 1
    return None


def _forget_the_parents_actors() -> None:
    """In a forked child, drop the parent's actors, which have no threads.

    The registry's lock is replaced too, since a thread that held it is gone.
    """
    registry = pykka.ActorRegistry
    registry._actor_refs_lock = threading.RLock()
    gone = threading.Event()
    gone.set()
    for ref in registry._actor_refs:
        if isinstance(ref, Ref):
            ref.actor_stopped = gone
    registry._actor_refs[:] = [ref for ref in registry._actor_refs if not isinstance(ref, Ref)]


after_fork.append(_forget_the_parents_actors)
