from tests.support import wait_until

LONG = 30


def listen(bus, address, then=lambda event: None, **options):
    """The list that a new subscription fills, once that is ready."""
    events = []

    def handle(event):
        events.append(event)
        then(event)

    bus.subscribe(address, handle, **options).wait_ready(LONG)
    return events


def data(events, count):
    wait_until(lambda: len(events) >= count, LONG, lambda: f"{len(events)} of {count} came")
    return [event.data for event in events]


def count(bus, name, counter):
    return bus.status().subscriptions[name].counters.get(counter, 0)


def take_away(bus, link):
    link.refuse()
    link.cut()
    wait_until(lambda: not bus.status().ready, LONG)
