"""A started bus does not survive a fork, so each worker starts and stops its own."""

wsgi_app = "shop.wsgi"
workers = 2


def post_worker_init(worker):
    from shop.bus import bus

    bus.start()


def worker_exit(server, worker):
    from shop.bus import bus

    bus.stop()
