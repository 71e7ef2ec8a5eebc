"""A stand-in for how Artemis creates addresses, queues and subscriptions."""

import threading
from collections import defaultdict, deque

import proton

from tests.amqp1.stand_in import StandIn


def capabilities(node):
    node.capabilities.rewind()
    return set(node.capabilities.get_object().elements) if node.capabilities.next() else set()


class Artemis(StandIn):
    """An address is multicast unless its first link asks for a queue. There are no wildcards."""

    product = "apache-activemq-artemis"

    def __init__(self, anycast=None):
        super().__init__()
        self.anycast = dict(anycast or {})
        """Whether each address that exists is anycast."""
        self.queues = defaultdict(dict)
        """For each address, the messages in each of its queues, by name."""
        self._lock = threading.Lock()

    def _attach(self, link):
        node = link.remote_source if link.is_sender else link.remote_target
        address, wanted = node.address, capabilities(node)
        with self._lock:
            anycast = self.anycast.setdefault(address, "queue" in wanted)
            if "queue" in wanted and not anycast:
                link.condition = proton.Condition("amqp:illegal-state", "not configured for queues")
                link.source.type = link.target.type = node.UNSPECIFIED
                return False
            if anycast:
                link.queue = address
            elif link.is_sender and {"shared", "global"} <= wanted and node.durability:
                link.queue = f"{link.name.partition('|')[0]}:global"
            else:
                link.queue = object()
            if anycast or link.is_sender:
                self.queues[address].setdefault(link.queue, deque())
        link.source.copy(link.remote_source)
        return super()._attach(link)

    def _close(self, link):
        """A close, unlike a detach, deletes a subscription."""
        if link.is_sender and not self.anycast[address := link.remote_source.address]:
            with self._lock:
                self.queues[address].pop(link.queue, None)

    def _accept_message(self, address, message):
        with self._lock:
            for queue in self.queues[address].values():
                queue.append(message)

    def _send(self, link):
        with self._lock:
            queue = self.queues[link.remote_source.address].get(link.queue)
            while queue and link.credit > 0:
                link.send(queue.popleft())
        link.drained()
