"""Log records of worker processes, and their `initializer`."""

import logging
import os
import signal
import threading

import pytest

from eventbus import Bus, ConfigError
from tests.pools import handlers
from tests.support import wait_until


@pytest.fixture
def records():
    class Keep(logging.Handler):
        def emit(self, record):
            record.handled_on = threading.current_thread().name
            kept.append(record)

    kept, logger, handler = [], logging.getLogger("shop"), Keep()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    yield kept
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
    logger.propagate = True


def test_records_reach_the_parent_whole_even_if_the_child_is_then_killed(records):
    with Bus() as bus:
        bus.subscribe("job", handlers.log, processes=True)
        bus.publish("job", "kill")
    info, error = records
    assert (info.name, info.funcName, info.getMessage()) == ("shop.orders", "log", "info kill")
    assert info.process != os.getpid()
    assert info.order == handlers.Order(7) and "lock" in info.lock
    assert error.msg == {"structured": True}
    for text in (
        logging.Formatter().format(error),
        logging.Formatter().formatException(error.exc_info),
    ):
        assert 'raise Awkward("this", "that")' in text
    assert info.handled_on == "RequestServer"


def test_a_running_child_follows_the_parents_levels(records):
    def logs(level):
        records.clear()
        bus.request("job", timeout=60)
        return level in {record.levelname for record in records}

    with Bus() as bus:
        bus.subscribe("job", handlers.log, processes=True)
        assert not logs("DEBUG")
        logging.getLogger("shop").setLevel(logging.DEBUG)
        wait_until(lambda: logs("DEBUG"))
        logging.getLogger("shop").setLevel(logging.ERROR)
        assert not logs("INFO")


@pytest.mark.parametrize(
    "configure",
    [
        "logging.basicConfig(level='INFO', stream=sys.stdout, format='%(message)s', force=True)",
        "log.addHandler(logging.StreamHandler(sys.stdout)); log.setLevel('INFO')",
        """logging.config.dictConfig({
    "version": 1,
    "handlers": {"out": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}},
    "loggers": {__name__: {"handlers": ["out"], "level": "INFO", "propagate": False}},
})""",
    ],
    ids=["basicConfig", "addHandler", "dictConfig"],
)
def test_a_line_is_logged_once_when_the_handlers_module_configures_logging(run, configure):
    program = run(f"""
import logging.config
log = logging.getLogger(__name__)
{configure}

@bus.on("job", processes=True)
def handle(event):
    log.info("handled")

if __name__ == "__main__":
    with bus:
        bus.publish("job")
""")
    assert program.communicate(timeout=60)[0] == "handled\n"


def test_a_handler_that_only_the_child_has_keeps_its_records(run, tmp_path):
    program = run("""
import logging

@bus.on("job", processes=True)
def handle(event):
    logging.basicConfig(level="DEBUG", filename="child.log", format="%(message)s")
    logging.debug("detail")
    logging.info("summary")

if __name__ == "__main__":
    logging.basicConfig(level="INFO", filename="parent.log", format="%(message)s")
    logging.getLogger("eventbus").setLevel("ERROR")
    with bus:
        bus.publish("job")
""")
    assert program.wait(60) == 0
    assert (tmp_path / "child.log").read_text() == "detail\nsummary\n"
    assert (tmp_path / "parent.log").read_text() == "summary\n"


def test_each_child_calls_the_initializer_once_before_it_imports_the_handler(run, tmp_path):
    (tmp_path / "settings.py").write_text("calls = []\ndef set_up(): calls.append(1)")
    (tmp_path / "models.py").write_text("""
import os, settings
assert settings.calls
def handle(event):
    print(len(settings.calls), flush=True)
    if event.data == "exit":
        os._exit(1)
""")
    program = run("""
import settings
settings.set_up()
import models
bus.subscribe("job", models.handle, processes=True, initializer=settings.set_up)
with bus:
    for job in ("a", "exit", "b"):
        bus.publish("job", job)
""")
    assert program.communicate(timeout=60)[0] == "1\n1\n1\n"


def test_an_initializer_that_fails_or_cannot_be_imported_is_named():
    with Bus() as bus:
        with pytest.raises(ConfigError, match=r"initializer.*lambda.*top level"):
            bus.subscribe("job", handlers.obey, processes=True, initializer=lambda: None)
        bus.subscribe("job", handlers.obey, processes=True, initializer=handlers.fail_to_set_up)
        bus.publish("job")
        bus.wait_idle(60)
        (letter,) = bus.dead_letters("job")
    assert letter.error.endswith("The initializer raised AttributeError: no settings")


def test_an_initializer_that_hangs_is_a_stall():
    with Bus() as bus:
        sub = bus.subscribe("job", handlers.obey, processes=True, initializer=signal.pause)
        bus.publish("job")
        wait_until(lambda: "initializer" in bus.status().subscriptions[sub.name].message, 60)
        assert bus.status().live and not bus.status().ready
        sub.unsubscribe()
