"""Every use of pykka's private hooks.

Stock pykka stops all actors in the process on a bare `BaseException`, reports no failed start, and
raises on a tell to the dead. `Base` keeps its refs, registry, futures and proxies, and leaves the
loop to a subclass.
"""

from __future__ import annotations

from typing import Any

import pykka
from pykka._envelope import Envelope
from pykka.messages import _ActorStop

from actors.supervision._mailbox import Mailbox


class Ref(pykka.ActorRef[Any]):
    """A `pykka.ActorRef` whose `tell` to a stopped actor does nothing."""

    def tell(self, message: Any) -> None:
        """Send a message. Never blocks or raises."""
        if not self.actor_stopped.is_set():
            self.actor_inbox.put(Envelope(message))


class Base(pykka.ThreadingActor):
    """A pykka actor on a `Mailbox`, whose thread `_launch` starts."""

    use_daemon_thread = True
    actor_inbox: Mailbox

    def __init__(self) -> None:
        super().__init__()
        self.ref = self._actor_ref = Ref(self)

    @staticmethod
    def _create_actor_inbox() -> Mailbox:
        return Mailbox()

    def _start_actor_loop(self) -> None:
        self._launch()

    def _launch(self) -> None:
        raise NotImplementedError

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
            self._turn_away(envelope)
            raise
        return True

    def _turn_away(self, envelope: Envelope[Any]) -> None:
        """Answer whoever waits on a message that came too late."""
        if envelope.reply_to is None:
            return
        if type(envelope.message) is _ActorStop:
            envelope.reply_to.set(None)
        else:
            error = pykka.ActorDeadError(f"{self} stopped before it handled the message")
            envelope.reply_to.set_exception((type(error), error, None))
