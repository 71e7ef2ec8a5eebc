"""Retake the manual's picture of the console, from a shop whose payment provider goes away."""

import argparse
import logging
import math
import tempfile
import time
from pathlib import Path

from eventbus import Breaker, Bus, Retry, web
from tests.web.helpers import TOKEN, chromium

ROOT = Path(__file__).parents[2]
CUSTOMERS = {f"c-{n}": f"{n} High Street" for n in range(100, 197)}
# The picture should not show where it was taken. This also stops the page's updates.
HIDE_FOLDERS = """(folders) => {
  window.fetch = () => new Promise(() => {});
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let text; (text = texts.nextNode()); )
    for (const folder of folders) text.data = text.data.replaceAll(folder, "/srv/shop");
}"""


def run_shop(bus, seconds):
    """Publish orders for this long. For the last part, no card can be charged."""
    end = time.monotonic() + seconds
    outage = end - 0.4 * seconds

    def charge(event):
        if time.monotonic() > outage:
            raise ConnectionError("payments.example.com does not answer")

    def ship(event):
        if time.monotonic() > end - 10:  # The counts of dead letters get time to agree.
            return None
        if event.data["order"] % 331 == 0:
            event.reject("The parcel is over 30 kg.")
        return CUSTOMERS[event.data["customer"]]

    breaker = Breaker(20, 60)
    bus.subscribe("orders.*", charge, group="billing", retry=Retry(), breaker=breaker, prefetch=50)
    bus.subscribe("orders.created", ship, group="shipping", retry=Retry(2, 0.2))
    bus.subscribe("orders.#", lambda event: None, group="audit")
    bus.schedule("reports.due", name="daily-report", cron="0 6 * * *")
    bus.schedule("shop.alive", name="heartbeat", every=10)
    order = 7000
    while (now := time.monotonic()) < end:
        order += 1
        bus.publish("orders.created", {"order": order, "customer": f"c-{100 + order % 100}"})
        time.sleep(0.02 + 0.006 * math.sin(now / 4))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.web.screenshot", description=__doc__)
    parser.add_argument("file", nargs="?", default=ROOT / "docs/console.png")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--width", type=int, default=1280, help="in pixels; default: 1280")
    parser.add_argument("--seconds", type=float, default=58, help="of traffic; default: 58")
    options = parser.parse_args()
    logging.disable(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        bus = Bus(f"sqlite:///{folder}/shop.db", name="shop")
        with bus, web.serve(bus, 0, TOKEN) as server:
            page = browser.new_page(
                viewport={"width": options.width, "height": 800},
                color_scheme="dark" if options.dark else "light",
            )
            page.goto(server.url)
            run_shop(bus, options.seconds)
            page.get_by_label("Token").fill(TOKEN)
            page.keyboard.press("Enter")
            page.locator("summary").first.click()
            page.locator("pre").first.wait_for()
            page.evaluate(HIDE_FOLDERS, [str(ROOT), folder])
            page.screenshot(path=options.file, full_page=True)


if __name__ == "__main__":
    main()
