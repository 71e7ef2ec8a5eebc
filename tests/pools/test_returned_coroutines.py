"""A coroutine that a layer returns is awaited before the ack, in a child process too."""

import pytest

from eventbus import Bus, Reject


async def refuse(event):
    raise Reject("It ran.")


async def returning(event, call_next):
    return call_next(event)


@pytest.mark.parametrize("processes", [False, True])
def test_the_handler_runs_under_middleware_that_does_not_await_it(processes):
    with Bus(middleware=[returning]) as bus:
        bus.subscribe("a", refuse, group="g", processes=processes)
        bus.publish("a")
        bus.wait_idle(60)
        assert [letter.error for letter in bus.dead_letters("g")] == ["It ran."]
