"""The page, in Chromium."""

import re
import threading

import pytest
import uvicorn
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from eventbus import Breaker, Bus, Group, Retry, web
from tests.support import free_port, wait_until
from tests.web.helpers import LONG, TOKEN, Billing, chromium

expect.set_options(timeout=1000 * LONG)
MARKUP = '<img src=x onerror="alert(1)"><b id="injected">'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that must raise no error, and ask nothing of another host."""
    errors, urls = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))  # noqa: PLW0108
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert errors == []
        assert [url for url in urls if not url.startswith(page.url) or TOKEN in url] == []


def unlock(page, token=TOKEN):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def press(page, name, role="button"):
    """Reach a control with the Tab key, and press it."""
    control = page.get_by_role(role, name=name, exact=True) if role else page.locator(name).first
    expect(control).to_be_visible()
    for _ in range(40):
        if control.evaluate("control => control === document.activeElement"):
            page.keyboard.press("Enter")
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"The Tab key does not reach {name}.")


def test_causes_queues_charts_and_schedules_show(page, bus, server):
    bus.subscribe("ok", print, group="fine")
    bus.subscribe("mail", print, group="mail: eu").pause()
    bus.subscribe("pay", lambda event: 1 / 0, group="pay", retry=Retry(9), breaker=Breaker(1, 600))
    bus.schedule("report", name="nightly", cron="0 3 * * *")
    for topic in ["pay"] + ["mail"] * 1200:
        bus.publish(topic)
    page.goto(server.url)
    expect(page.locator("#summary")).to_have_text("Ready1 breaker open1 paused")
    actors = page.locator("#tree .actor")
    expect(actors.nth(1)).to_contain_text("Subscriptionmail: eupaused")
    expect(actors.nth(0).locator(".cause")).to_contain_text("ZeroDivisionError")
    expect(page.locator("#queues tbody tr").first).to_contain_text("mail: eumail1,200")
    expect(page.get_by_role("img", name="Depth over")).to_have_accessible_name(
        # The one for "pay" counts if it was still in its queue at a reading.
        re.compile("^Depth over the last 1 min: at most 1,20[01] events in all queues$")
    )
    expect(page.locator("#schedules")).to_contain_text("nightly")
    expect(page.locator("#partitions")).to_be_hidden()

    def rate_shows():
        bus.publish("ok")
        return page.get_by_label("Rate", exact=True).locator("b").inner_text() not in "0?"

    wait_until(rate_shows, LONG)


def test_the_members_of_a_partitioned_group_show_with_their_partitions(page, serve, tmp_path):
    url = f"sqlite:///{tmp_path}/events.db"
    here, there = Bus(url), Bus(url)
    here.subscribe("b", print, group="idle", partitions=4).pause()
    with here, there:
        members = [
            bus.subscribe("a", print, group="ledger", partitions=16) for bus in (here, there)
        ]

        def status(bus):
            return bus.status().subscriptions["ledger"].partitions

        def shared():
            return all((one := status(bus)) and len(one.held) == 8 for bus in (here, there))

        def listed(row):
            runs = (run.split("\u2013") for run in row.locator(".muted").inner_text().split(", "))
            return tuple(n for run in runs for n in range(int(run[0]), int(run[-1]) + 1))

        wait_until(shared, LONG, here.status)
        page.goto(serve(here).url)
        idle, ledger = (page.locator(f".partitions[data-key={key}]") for key in ("idle", "ledger"))
        expect(idle.locator("li").last).to_have_text("no known owner0\u20133")
        expect(ledger.locator(".title")).to_have_text("ledger8 of 16 in this process")
        expect(ledger.locator(".cells .elsewhere")).to_have_count(8)
        rows = ledger.locator("li")
        expect(rows).to_contain_text(
            [f"{status(here).member} (this process)", status(there).member]
        )
        assert [*map(listed, rows.all())] == [status(here).held, status(there).held]
        members[1].pause()
        expect(rows.locator(".muted")).to_have_text(["0\u201315", "none"])


def test_a_long_error_is_not_cut_within_a_character(page, bus, server):
    (billing := Billing(bus)).give_up(a1={"reject": "x" * 199 + "\N{GRINNING FACE}"})
    page.goto(server.url)
    unlock(page)
    page.locator("summary").click()
    page.get_by_role("button", name="Discard this one").click()
    page.get_by_role("dialog").get_by_role("button", name="Discard").click()
    expect(page.locator("#outcome")).to_have_text("Discarded 1 dead letter of billing.")
    assert billing.dead() == []


def test_letters_are_replayed_and_discarded_by_keyboard_under_a_path(page, bus, billing, request):
    host = Starlette(routes=[Mount("/ops/bus", web.app(bus, TOKEN))])
    server = uvicorn.Server(uvicorn.Config(host, port=(port := free_port()), log_config=None))
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    request.addfinalizer(lambda: (setattr(server, "should_exit", True), thread.join(LONG)))
    wait_until(lambda: server.started, LONG)
    page.goto(f"http://127.0.0.1:{port}/ops/bus/")

    press(page, "Show 3 dead letters of billing")
    page.keyboard.type("wrong\n")
    expect(page.locator("#outcome")).to_have_text("That token is wrong.")
    page.keyboard.type(f"{TOKEN}\n")
    errors = page.locator(".error > details > summary")
    expect(errors).to_contain_text(["2failedKeyError: 'customer-a1'", "1rejectedNo such card."])
    press(page, "summary", role=None)
    expect(page.locator("pre")).to_contain_text(['"n": 1', "in charge"])

    billing.fixed = True
    press(page, "Discard all")
    expect(page.get_by_role("dialog")).to_contain_text("cannot be undone")
    page.keyboard.press("Enter")  # Cancel has the focus.
    press(page, "Replay these 2")
    expect(page.get_by_role("dialog")).to_contain_text("Replay 2 dead letters of billing?")
    assert billing.dead() == ["a1", "a2", "b1"]
    press(page, "Replay")
    expect(page.locator("#outcome")).to_have_text("Replayed 2 dead letters of billing.")
    wait_until(lambda: billing.handled == ["a1", "a2"], LONG)
    assert billing.dead() == ["b1"]
    press(page, "Discard all")
    press(page, "Discard")
    expect(page.locator("#letters")).to_have_text("billing has no dead letters.")
    assert (billing.dead(), billing.handled) == ([], ["a1", "a2"])


def test_text_stays_text_and_fits_a_phone_in_light_and_dark(page, bus, server):
    data = {"reject": MARKUP + "x" * 300, "amount": 2**63 - 1}
    Billing(bus, MARKUP + "/" + "g" * 100).give_up(**{MARKUP: data})
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(server.url)
    expect(page.locator("#queues")).to_contain_text(MARKUP)
    unlock(page)
    page.locator("summary").click()
    expect(page.locator("pre").first).to_contain_text(str(2**63 - 1))
    expect(page.locator("summary")).to_contain_text([MARKUP, MARKUP])
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.get_by_role("button", name="Discard this one").click()
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    assert page.locator("img, #injected").count() == 0

    def red(scheme):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").partition(",")[0])

    assert red("dark") < 50 and red("light") > 200
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Lock", exact=True).click()
    expect(page.locator("#letters")).to_be_empty()


def test_an_absent_broker_and_an_absent_process_are_reported(page, bus, serve):
    with Bus(f"amqp://127.0.0.1:{free_port()}") as cut_off:
        cut_off.subscribe("a", print, group="billing")
        page.goto((server := serve(cut_off, token=None)).url)
        expect(page.locator("#summary")).to_have_text("Not ready")
        expect(page.locator("#tree .cause").first).to_contain_text("refused")
        expect(page.locator("#queues")).to_contain_text("cannot be reached")
        expect(page.locator("#dead-off")).to_be_visible()
    server.close()
    expect(page.get_by_role("alert")).to_contain_text("The process does not answer")
    serve(bus, server.url.removeprefix("http://"))
    expect(page.locator("#summary")).to_have_text("Ready")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_label("Token")).to_be_visible()


def test_long_lists_are_cut_and_trouble_comes_first(page, bus, server):
    billing = Billing(bus)
    billing.give_up(**{f"e{n}": {} for n in range(600)}, rare={"reject": "No such card."})
    for n in range(230):
        last = bus.subscribe(f"t{n}", print, group=f"group{n}")
    last.pause()
    bus.declare(Group("unread", "u"))
    page.goto(server.url)
    expect(page.locator("#tree .actor").first).to_contain_text("group229paused")
    expect(page.locator("#queues tbody tr").first).to_contain_text("billing")
    unlock(page)
    expect(page.locator("#letters")).to_contain_text("The oldest 500 of 601, with 1 kind of error")
    page.locator("summary").click()
    expect(page.locator("summary")).to_have_count(4)
    assert page.locator("main *:not(option)").count() < 1000

    page.get_by_label("Error contains").fill("card")
    page.keyboard.press("Enter")
    expect(page.locator("summary")).to_contain_text(["No such card."])
    press(page, "Discard all that match")
    press(page, "Discard")
    expect(page.locator("#outcome")).to_have_text("Discarded 1 dead letter of billing.")
    assert len(billing.dead()) == 600

    page.locator("#queues").get_by_role("button", name="Show 200 more").click()
    expect(page.locator("#queues tbody tr")).to_have_count(212)
    page.get_by_label("Filter actors and queues").fill("unread")
    expect(page.locator("#queues tbody tr")).to_contain_text(["unread"])
    expect(page.locator("#queues tbody tr")).to_have_count(1)
