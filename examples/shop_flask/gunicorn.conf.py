"""A started bus does not survive a fork, so each worker starts and stops its own."""

import logging

wsgi_app = "shop.app:app"
workers = 2

logging.basicConfig(level=logging.INFO, format="[%(process)d] %(levelname)s %(name)s: %(message)s")


def post_worker_init(worker):
    from shop.bus import bus

    bus.start()


def worker_exit(server, worker):
    from shop.bus import bus

    bus.stop()
