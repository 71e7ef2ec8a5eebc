import os

# shop.bus reads this at import. Under `override`, nothing connects to it.
os.environ["EVENTBUS_BROKER"] = "amqp://unused.invalid"
