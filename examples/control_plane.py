"""A service with a dedicated queue, and a client with a transient one.

python examples/control_plane.py amqp://localhost
python examples/control_plane.py mqtt://localhost
"""

import sys
from queue import SimpleQueue

from eventbus import ControlPlaneManager

if len(sys.argv) != 2:
    sys.exit(__doc__)

service = ControlPlaneManager(sys.argv[1], name="pump")
client = ControlPlaneManager(sys.argv[1])
done, heard = SimpleQueue(), SimpleQueue()


def obey(command):
    service.publish_message("pump.status", b"did " + command, persist=True).wait(30)
    done.put(command.decode())


def command(payload):
    client.publish_message("pump.commands", payload, persist=True).wait(30)


client.add_subscription_channel("pump.status", [heard.put], persist=False)
service.add_subscription_channel("pump.commands", [obey], persist=True)

with client:
    client.bus.wait_ready(30)
    with service:
        # Its first act, with no wait for the connection, on a broker that has never seen it.
        service.publish_message("pump.status", b"started", persist=True)
        print("client heard:", heard.get(timeout=30).decode())

    command(b"open")  # The service is away, and its queue keeps this.
    with service:
        print("service obeyed:", done.get(timeout=30))
        print("client heard:", heard.get(timeout=30).decode())

        client.remove_subscription_channel("pump.status")
        command(b"close")
        print("service obeyed:", done.get(timeout=30))

print("client heard no more" if heard.empty() else f"client heard: {heard.get()}")
