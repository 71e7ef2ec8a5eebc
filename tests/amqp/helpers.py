"""What the RabbitMQ tests have in common."""

from tests.support import wait_until


class Inbox(list):
    """A handler that keeps its events."""

    def __call__(self, event):
        self.append(event)

    def __bool__(self):
        return True

    @property
    def data(self):
        return [event.data for event in self]

    def wait(self, count, timeout=15):
        wait_until(lambda: len(self) >= count, timeout, lambda: f"{len(self)} of {count} events")
        return self


def listen(bus, address, **options):
    """Subscribe on a running bus, and return the events as they come."""
    inbox = Inbox()
    bus.subscribe(address, inbox, **options).wait_ready(20)
    return inbox


def fail(event):
    raise RuntimeError("no good")


def dead_letters(bus, group, count):
    """Wait until a group has this many."""
    wait_until(lambda: len(bus.dead_letters(group)) >= count, 15, bus.status)
    return bus.dead_letters(group)


def says(bus, words, timeout=15):
    """Wait until the status holds these words."""
    wait_until(lambda: words in str(bus.status().as_dict()), timeout, bus.status)


def fetch(channel, queue):
    """The next message of a queue, by pika: method, properties and body."""
    return wait_until(lambda: (got := channel.basic_get(queue, auto_ack=True))[0] and got)


def as_user(vhost, name, password):
    return vhost.url.replace("guest:guest", f"{name}:{password}")
