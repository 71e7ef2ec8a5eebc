"""Proxies that give a RabbitMQ the rules of brokers that the tests cannot run."""

import contextlib
import re
import socket
import threading
from urllib.parse import urlsplit

import pika.frame
from pika import spec


class StandIn:
    """Passes on AMQP 0-9-1 frames. Subclasses change the methods in them."""

    def __init__(self, url):
        target = urlsplit(url)
        self._target = target.hostname, target.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self._threads = [], []
        self.url = url.replace(f":{target.port}", f":{self._listener.getsockname()[1]}")

    def change(self, method):
        """Change a method from either side, in place. Returns whether it did."""
        raise NotImplementedError

    def __enter__(self):
        self._run(self._accept)
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._threads[0].join()
        _hang_up(*self._sockets)
        for thread in self._threads:
            thread.join()
        for sock in (self._listener, *self._sockets):
            sock.close()

    def _run(self, target, *arguments):
        self._threads.append(threading.Thread(target=target, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += ends
                for sock in ends:
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._run(self._pass_on, *ends, len(b"AMQP\0\0\x09\1"))
                self._run(self._pass_on, *reversed(ends), 0)

    def _pass_on(self, source, sink, greeting):
        with contextlib.suppress(OSError), source.makefile("rb") as stream:
            sink.sendall(stream.read(greeting))
            while len(head := stream.read(7)) == 7:
                data = head + stream.read(int.from_bytes(head[3:]) + 1)
                frame = pika.frame.decode_frame(data)[1] if head[0] == spec.FRAME_METHOD else None
                sink.sendall(frame.marshal() if frame and self.change(frame.method) else data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)


class OtherWording(StandIn):
    """As on LavinMQ, errors have the same codes in other words, and priorities have 32 bits."""

    def change(self, method):
        if isinstance(method, spec.Channel.Close | spec.Connection.Close):
            method.reply_text = f"Error {method.reply_code}"
            return True
        if isinstance(method, spec.Basic.Consume) and method.arguments.get("x-priority", 0) >> 31:
            method.arguments["x-priority"] = "out of bounds"
            return True
        return False


class GuardedLookups(StandIn):
    """As from RabbitMQ 4.2.7, a passive declare needs any permission on its queue or exchange."""

    def __init__(self, url):
        super().__init__(url)
        self.permissions = {}
        self.refused = set()

    def change(self, method):
        if not getattr(method, "passive", False):
            return False
        name = method.queue if isinstance(method, spec.Queue.Declare) else method.exchange
        if any(re.search(self.permissions[one], name) for one in ("configure", "write", "read")):
            return False
        # Without the configure permission, the broker refuses a real declaration in the same way.
        self.refused.add(name)
        method.passive, method.durable, method.type = False, True, "direct"
        return True


class ForbiddenLookups(StandIn):
    """As on RabbitMQ 4.2.6, a user who may read a queue but not configure it cannot look it up."""

    def __init__(self, vhost, queue):
        vhost.broker.add_user("reader", "secret")
        vhost.grant("reader", configure=f"^(?!{queue}$)")
        super().__init__(vhost.url.replace("guest:guest", "reader:secret"))
        self._queue = queue

    def change(self, method):
        if isinstance(method, spec.Queue.Declare) and method.queue == self._queue:
            method.passive, method.durable = False, True
            return True
        return False
