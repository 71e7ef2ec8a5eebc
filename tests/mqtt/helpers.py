import contextlib
import socket
import subprocess
import threading

from tests.support import wait_until

CONNACK = b"\x20\x03\0\0\0"


class Seen(list):
    """A handler that keeps its events."""

    def __call__(self, event):
        self.append(event)

    @property
    def data(self):
        return [event.data for event in self]

    def wait(self, count, timeout=20):
        wait_until(lambda: len(self) >= count, timeout, lambda: f"{len(self)} of {count} events")
        return self.data


def listen(bus, address, **options):
    """Subscribe, and wait until that is live."""
    seen = Seen()
    seen.subscription = bus.subscribe(address, seen.__call__, **options)
    seen.subscription.wait_ready(20)
    return seen


def send(bus, address, values, **options):
    """Publish each value, and wait until all are safe."""
    for receipt in [bus.publish(address, value, **options) for value in values]:
        receipt.wait(20)


def restarts(bus):
    return sum(part.counters.get("restarts", 0) for part in bus.status().connections.values())


def says(bus, text, timeout=20):
    wait_until(lambda: text in bus.status().message, timeout, bus.status)


def mosquitto_pub(broker, topic, *options, version="5"):
    protocol = "5" if version == "5" else "311"
    address = ["-h", broker.host, "-p", str(broker.port), "-V", protocol]
    subprocess.run(["mosquitto_pub", *address, "-t", topic, *options], check=True, timeout=20)


class MosquittoSub:
    """A lasting session of mosquitto_sub, which collects until it is read."""

    def __init__(self, broker, topic, version="5"):
        protocol = ["5", "-x", "600"] if version == "5" else ["311"]
        self._command = [
            "mosquitto_sub",
            "-h",
            broker.host,
            "-p",
            str(broker.port),
            "-V",
            *protocol,
        ]
        self._command += ["-c", "-i", f"sub{id(self)}", "-q", "1", "-t", topic]
        subprocess.run([*self._command, "-E"], check=True, timeout=20)

    def read(self, count, form="%t %p"):
        command = [*self._command, "-C", str(count), "-F", form]
        done = subprocess.run(command, check=True, timeout=20, capture_output=True, text=True)
        return done.stdout.splitlines()


@contextlib.contextmanager
def scripted(script):
    """A port for input that no real broker sends. It answers only its first client.

    `script` gets the socket and the client's first bytes.
    """

    def serve():
        with contextlib.suppress(OSError):
            links.append(link := listener.accept()[0])
            script(link, link.recv(4096))
            while link.recv(4096):
                pass

    links = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            for sock in (listener, *links):
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
            thread.join()
            for link in links:
                link.close()
