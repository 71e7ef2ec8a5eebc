from eventbus import Queue
from tests.support import wait_until

TIMEOUT = 30
JOBS = Queue("jobs")


def as_amqp1(url):
    return url.replace("amqp", "amqp1", 1)


class Site:
    """A virtual host, as its operator and a pika client see it."""

    def __init__(self, vhost, channel):
        self.vhost, self.channel = vhost, channel
        self.url = as_amqp1(vhost.url)
        self.tls_url = as_amqp1(vhost.tls_url)

    def provision(self, name, pattern=None, **arguments):
        self.channel.queue_declare(name, durable=True, arguments=arguments)
        if pattern:
            self.channel.queue_bind(name, "events", pattern)

    def waiting(self, name="jobs"):
        return self.channel.queue_declare(name, passive=True).method.message_count

    def fetch(self, name="jobs"):
        def get():
            method, properties, body = self.channel.basic_get(name, auto_ack=True)
            return method and (method, properties, body)

        return wait_until(get, TIMEOUT)


class Inbox(list):
    def __call__(self, event):
        self.append(event)

    def wait(self, count=1):
        wait_until(lambda: len(self) >= count, TIMEOUT, lambda: f"{len(self)} of {count} came")
        return [event.data for event in self]


def listen(bus, address, **options):
    inbox = Inbox()
    inbox.subscription = bus.subscribe(address, inbox, **options)
    inbox.subscription.wait_ready(TIMEOUT)
    return inbox


def reconnects(bus):
    return sum(part.counters["reconnects"] for part in bus.status().connections.values())


def says(bus, words):
    """The drawn status, once it has these words."""

    def drawn():
        text = str(bus.status())
        return words in text and text

    return wait_until(drawn, TIMEOUT, bus.status)
