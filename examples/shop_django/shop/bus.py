"""The bus. The web server only publishes on it, and the `worker` command adds the routers.

gunicorn.conf.py starts it in the web server. Nothing does under `runserver`, or in a shell, and
events that are published in a transaction do not need that.
"""

from django.conf import settings

from eventbus import Bus
from shop import connections

bus = Bus(
    settings.EVENTBUS_BROKER,
    name="shop",
    database=settings.EVENTBUS_DATABASE,
    middleware=[connections.middleware],
)
