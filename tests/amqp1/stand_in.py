"""A small AMQP 1.0 server, for the rules of brokers that the tests cannot run."""

import contextlib
import select
import socket
import threading
from collections import defaultdict

import proton


class StandIn:
    """Takes messages for any address, and delivers none. A test may change its attributes."""

    product = "stand-in"

    def __init__(self, starved=()):
        self.starved = set(starved)
        """The addresses that get no credit, as on Qpid Dispatch when they have no consumer."""
        self.rejection = None
        """The name of the error with which every message is rejected."""
        self.accepted = defaultdict(list)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._closing = threading.Event()
        self._threads = [threading.Thread(target=self._accept, daemon=True)]
        self.url = f"amqp1://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        self._threads[0].start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                sock = self._listener.accept()[0]
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._threads.append(threading.Thread(target=self._serve, args=[sock], daemon=True))
                self._threads[-1].start()

    def _serve(self, sock):
        connection, events, links = proton.Connection(), proton.Collector(), []
        transport = proton.Transport(proton.Transport.SERVER)
        transport.sasl().allowed_mechs("ANONYMOUS")
        connection.properties = {proton.symbol("product"): self.product}
        connection.collect(events)
        transport.bind(connection)
        with sock, contextlib.suppress(OSError):
            while not self._closing.is_set() and (room := transport.capacity()) > 0:
                if select.select([sock], [], [], 0.05)[0]:
                    if not (data := sock.recv(room)):
                        break
                    transport.push(data)
                while event := events.peek():
                    self._handle(event, links)
                    events.pop()
                for link in links:
                    self._send(link) if link.is_sender else self._receive(link)
                while (size := transport.pending()) > 0:
                    sock.sendall(transport.peek(size))
                    transport.pop(size)

    def _handle(self, event, links):
        if event.type is proton.Event.LINK_REMOTE_OPEN:
            if not self._attach(event.link):
                event.link.open()
                event.link.close()
                return
            links.append(event.link)
        elif event.type is proton.Event.LINK_REMOTE_CLOSE and event.link in links:
            links.remove(event.link)
            self._close(event.link)
        elif event.type is proton.Event.LINK_REMOTE_DETACH:
            links.remove(event.link)
            event.link.detach()
        elif event.type is proton.Event.SESSION_REMOTE_CLOSE:
            links[:] = [link for link in links if link.session != event.session]
        if event.type.method.endswith("_remote_open"):
            event.context.open()
        elif event.type.method.endswith("_remote_close"):
            event.context.close()

    def _attach(self, link):
        """Give the link its ends. Returns whether it is accepted."""
        link.target.copy(link.remote_target)
        return True

    def _close(self, link):
        pass

    def _send(self, link):
        pass

    def _accept_message(self, address, message):
        self.accepted[address].append(int(bytes(message.body)))

    def _receive(self, link):
        address = link.remote_target.address
        while (delivery := link.current) and not delivery.partial:
            message = proton.Message()
            message.decode(link.recv(delivery.pending))
            link.advance()
            if rejection := self.rejection:
                delivery.local.condition = proton.Condition(rejection, "Try later")
            else:
                self._accept_message(address, message)
            delivery.update(delivery.REJECTED if rejection else delivery.ACCEPTED)
            delivery.settle()
        if address not in self.starved and link.credit < 100:
            link.flow(200)
