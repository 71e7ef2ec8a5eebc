"""A shop whose two gunicorn workers take orders, bill them and send mail.

In examples/shop_flask, with RabbitMQ running and a mail server on localhost:1025:

    pip install flask gunicorn pytest
    EVENTBUS_BROKER=amqp://localhost gunicorn
    curl -X PUT localhost:8000/orders/7 --json '{"email": "ada@example.com", "cents": 950}'
    curl localhost:8000/orders/7

Its tests need neither server: python -m pytest
"""
