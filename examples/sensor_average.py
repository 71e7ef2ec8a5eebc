"""Each room's average temperature, over windows of three readings, with ReactiveX.

Run it as it is, or give it a broker: python sensor_average.py mqtt://localhost
"""

import sys

from reactivex import operators as ops

from eventbus import Bus

bus = Bus(sys.argv[1] if len(sys.argv) > 1 else None)


def averages(room):
    return room.pipe(
        ops.map(lambda event: event.data),
        ops.buffer_with_count(3),  # For windows of time: ops.buffer_with_time(60)
        ops.filter(bool),
        ops.map(lambda window: f"{room.key}: {sum(window) / len(window):.1f}"),
    )


bus.observable("sensors/+/temperature").pipe(
    ops.group_by(lambda event: event.topic.split("/")[1]),
    ops.flat_map(averages),
).subscribe(print)

with bus:
    bus.wait_ready(10)
    for step in range(6):
        bus.publish("sensors/kitchen/temperature", 20 + step)
        bus.publish("sensors/cellar/temperature", 10 + step)
