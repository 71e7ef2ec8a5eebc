import contextlib
import os

import httpx
from playwright.sync_api import sync_playwright

from eventbus import Reject, Retry
from tests.support import install, wait_until

TOKEN = "correct-horse-battery"
LONG = 30
_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextlib.contextmanager
def chromium():
    """The Chromium on PATH, with no window. It cannot use its sandbox as root."""
    path = install.chromium()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=_FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        with contextlib.closing(browser):
            yield browser


def client(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=LONG)


class Billing:
    """A group that gives up every event until it is `fixed`."""

    def __init__(self, bus, group="billing"):
        self.bus, self.group, self.fixed, self.handled = bus, group, False, []
        self.subscription = bus.subscribe("orders.#", self.charge, group=group, retry=Retry(1))
        self.subscription.wait_ready(LONG)

    def charge(self, event):
        if self.fixed:
            self.handled.append(event.id)
        elif "reject" in event.data:
            raise Reject(event.data["reject"])
        else:
            raise KeyError(f"customer-{event.id}")

    def give_up(self, **events):
        """Leave a dead letter with each of these ids and data."""
        expected = len(self.dead()) + len(events)
        for id, data in events.items():
            self.bus.publish("orders.created", data, id=id)
        wait_until(lambda: len(self.dead()) == expected, LONG, self.bus.status)

    def dead(self):
        return [letter.event.id for letter in self.bus.dead_letters(self.group, 10_000)]
