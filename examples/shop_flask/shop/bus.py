"""The bus. It is made at import, and started in each worker by gunicorn.conf.py."""

import os
from contextlib import contextmanager

from eventbus import Bus
from shop import billing, mail
from shop.db import db


@contextmanager
def lifespan(bus):
    # This opens after the fork and before any handler runs, and closes after the last has ended.
    with db.opened():
        yield


# With no URL, a bus would keep its events in this process. So the variable has no default.
bus = Bus(os.environ["EVENTBUS_BROKER"], name="shop", lifespan=lifespan)
bus.include(billing.router)
bus.include(mail.router)
