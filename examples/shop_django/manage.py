"""A shop on Django: the web server takes orders, and a worker bills them and sends mail.

In examples/shop_django, with a mail server on localhost:1025:

    pip install django gunicorn
    python manage.py migrate
    python manage.py worker &
    gunicorn &
    curl -X PUT localhost:8000/orders/7 --json '{"email": "ada@example.com", "cents": 950}'
    curl localhost:8000/orders/7

The shop's SQLite file is the broker too. With EVENTBUS_BROKER=amqp://localhost the same code runs
on RabbitMQ, and the file is its outbox.

Let the worker connect once before the first order: until then, no queue collects the events.
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
