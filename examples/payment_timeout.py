"""An order that expires unless it is paid in time. Its timer waits in SQLite, so restarts keep it.

python examples/payment_timeout.py shop.db work &
python examples/payment_timeout.py shop.db order 7 1800
python examples/payment_timeout.py shop.db order 8 5
python examples/payment_timeout.py shop.db pay 7
"""

import sys
from urllib.parse import quote

from eventbus import Bus, Queue

EXPIRIES = Queue("expiries")


def expire(event):
    print(f"order {event.data} has expired", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [path, "work"]:
            bus = Bus(f"sqlite:///{quote(path)}")
            bus.subscribe(EXPIRIES, expire)
            bus.run()
        case [path, "order", order, seconds]:
            with Bus(f"sqlite:///{quote(path)}") as bus:
                bus.publish(EXPIRIES, order, id=f"expire-{order}", delay=float(seconds)).wait(30)
        case [path, "pay", order]:
            with Bus(f"sqlite:///{quote(path)}") as bus:
                bus.wait_ready(30)
                # Even at the last instant, an order is either paid or expires, and never both.
                if not bus.cancel(f"expire-{order}"):
                    sys.exit(f"order {order} is not waiting for a payment")
            print(f"order {order} is paid")
        case _:
            sys.exit(__doc__)
