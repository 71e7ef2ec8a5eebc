"""The bus as a guest in a process: exits, signals, forks, descriptors and the wall clock."""

import signal

import pytest

from tests.core.helpers import LONG, output, program
from tests.support import free_port

everywhere = pytest.mark.parametrize("url", ["local", "mqtt", "amqp"], indirect=True)
PROMPT = 12
"""Well under the 25 s of a full stop, with room for a busy machine."""


def test_a_program_that_ends_without_stop_flushes_first(make_bus, mqtt_url):
    bus = make_bus(mqtt_url)
    with bus, bus.stream("t") as events:
        bus.wait_ready(LONG)
        output("bus = Bus(sys.argv[1]); bus.start(); bus.publish('t', 'bye')", mqtt_url)
        assert next(iter(events)).data == "bye"


def test_a_program_ends_though_a_handler_hangs_and_the_broker_is_away():
    text = """
        bus, stuck = Bus(), threading.Event()
        bus.subscribe("t", lambda _: (stuck.set(), threading.Event().wait()))
        away = Bus(sys.argv[1])
        for one in (bus, away):
            one.start()
            one.publish("t")
        stuck.wait()
        print("ending")
    """
    with program(text, f"mqtt://127.0.0.1:{free_port()}") as child:
        assert child.stdout.readline() == "ending\n"
        assert child.wait(PROMPT) == 0
        assert "1 event neither confirmed nor stored" in child.stderr.read()


def test_ctrl_c_ends_each_wait():
    text = """
        def interrupt(name, wait):
            main = threading.main_thread().ident
            def press():
                while sys._current_frames()[main].f_code.co_name != "wait":
                    time.sleep(0.01)
                time.sleep(0.02)
                signal.pthread_kill(main, signal.SIGINT)
            try:
                threading.Timer(0.05, press).start()
                wait()
            except KeyboardInterrupt:
                print(name)

        bus, stuck = Bus(), threading.Event()
        sub = bus.subscribe("t", lambda _: (stuck.set(), threading.Event().wait()))
        bus.start()
        bus.publish("t")
        stuck.wait()
        interrupt("unsubscribe", sub.unsubscribe)
        interrupt("stop", bus.stop)
        print(bus.status().message)

        with Bus(sys.argv[1], max_pending=1) as bus:
            interrupt("receipt", bus.publish("t").wait)
            interrupt("publish", lambda: bus.publish("t"))
            interrupt("flush", bus.flush)
            interrupt("wait_ready", bus.wait_ready)
            interrupt("wait_idle", bus.wait_idle)
            print("last")
            bus.flush()
    """
    with program(text, f"mqtt://127.0.0.1:{free_port()}") as child:
        expected = "unsubscribe stop stopped receipt publish flush wait_ready wait_idle last"
        assert " ".join(child.stdout.readline().strip() for _ in range(9)) == expected
        child.send_signal(signal.SIGINT)
        assert child.wait(PROMPT) == -signal.SIGINT


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_run_lets_the_running_handler_finish_and_restores_the_signals(number):
    text = """
        bus = Bus()
        @bus.on("t")
        def handle(event):
            print("handling")
            while bus.status().message != "stopping":
                time.sleep(0.01)
            bus.publish("next")
        bus.subscribe("next", lambda _: print("finished"))
        bus.publish("t")
        bus.run()
        print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    with program(text) as child:
        assert child.stdout.readline() == "handling\n"
        child.send_signal(number)
        assert child.wait(LONG) == 0
        assert child.stdout.read().split() == ["finished", "True", "True"]


def test_a_signal_that_lands_on_another_thread_ends_a_wait_too():
    text = """
        def press():
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        bus = Bus(sys.argv[1])
        bus.start()
        for wait in (bus.flush, bus.wait_ready, lambda: bus.run(0)):
            bus.publish("t", persist=False)
            try:
                threading.Timer(0.1, press).start()
                wait()
            except KeyboardInterrupt:
                pass
            print("ended")
    """
    assert output(text, f"mqtt://127.0.0.1:{free_port()}") == ["ended"] * 3


def test_run_returns_when_a_handler_stops_the_bus_and_raises_when_the_bus_fails():
    text = """
        import logging, pykka
        logging.disable()
        root = lambda: pykka.ActorRegistry.get_by_class_name("BusSupervisor")[0]
        for handler in (lambda _: bus.stop(), lambda _: root().tell("garbage")):
            bus = Bus()
            bus.subscribe("t", handler)
            bus.publish("t")
            try:
                print(bus.run())
            except eventbus.Closed:
                print("Closed")
    """
    assert output(text) == ["None", "Closed"]


@everywhere
def test_a_forked_child_cannot_use_a_started_bus_and_can_start_a_new_one(url):
    text = """
        import pykka, queue, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        got = queue.SimpleQueue()
        started, fresh = Bus(sys.argv[1] or None), Bus(sys.argv[1] or None)
        sub = started.subscribe("parent", got.put)
        fresh.subscribe("fresh", got.put)
        started.start()
        started.wait_ready(30)

        # As when another thread is starting or ending an actor at the moment of the fork.
        held, forked = threading.Event(), threading.Event()
        def hold():
            with pykka.ActorRegistry._actor_refs_lock:
                held.set()
                forked.wait()
        threading.Thread(target=hold).start()
        held.wait()

        if (pid := os.fork()) == 0:
            signal.alarm(60)
            publish = lambda: started.publish("parent")
            for call in (publish, started.start, started.flush, sub.pause):
                try:
                    call()
                except eventbus.Closed as error:
                    print("forked" in str(error))
            started.stop()
            with fresh:
                fresh.publish("fresh", "child")
                print(got.get(timeout=30).data)
            pykka.ActorRegistry.stop_all()
            sys.exit()
        forked.set()
        print(os.waitpid(pid, 0)[1])
        started.publish("parent", "parent")
        print(got.get(timeout=30).data)
        print(sum(part.counters["reconnects"] for part in started.status().connections.values()))
    """
    assert output(text, url or "") == ["True"] * 4 + ["child", "0", "parent", "0"]


@everywhere
def test_the_bus_works_with_over_1024_open_files_and_a_wall_clock_that_jumps(url):
    text = """
        import itertools, logging, queue, resource
        logging.disable()
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, most))
        files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
        real, jumps = time.time, itertools.cycle([86_400, 86_400, -86_400])
        time.time = jumping = lambda: real() + next(jumps)
        for name, module in list(sys.modules.items()):
            if name.startswith(("eventbus", "actors")) and getattr(module, "time", None) is real:
                module.time = jumping

        got = queue.SimpleQueue()
        def handle(event):
            got.put(time.monotonic())
            assert event.attempt == 2

        with Bus(sys.argv[1] and sys.argv[1] + "?heartbeat=2" or None) as bus:
            bus.subscribe("t", handle, timeout=20, retry=eventbus.Retry(attempts=2, delay=0.3))
            bus.publish("t").wait(30)
            print(-got.get(timeout=30) + got.get(timeout=30) >= 0.3)
            bus.wait_idle(30)
            print(sum(part.counters["reconnects"] for part in bus.status().connections.values()))
    """
    assert output(text, url or "") == ["True", "0"]


@pytest.mark.slow
@everywhere
def test_a_thousand_subscriptions_that_come_and_go_leave_nothing_behind(url, request):
    text = """
        import gc, pykka, queue
        from tests.support import wait_until

        def cycle(count):
            for n in range(count):
                got = queue.SimpleQueue()
                with bus.subscribe(f"t.{n % 10}", got.put) as sub:
                    if n % 20 == 0:
                        bus.publish(f"t.{n % 10}")
                        got.get(timeout=30)

        def usage():
            gc.collect()
            actors, files = pykka.ActorRegistry.get_all(), os.listdir("/dev/fd")
            return threading.active_count(), len(actors), len(files), len(gc.get_objects())

        with Bus(sys.argv[1] or None) as bus:
            cycle(50)
            bus.wait_ready(30)
            before = usage()
            cycle(1000)
            slack = (0, 0, 0, 500)
            back = lambda: all(now <= was + more for now, was, more in zip(usage(), before, slack))
            wait_until(back, 20, lambda: (before, usage()))
            print(len(bus.status().subscriptions), bus.status().ready)
    """
    assert output(text, url or "") == ["0 True"]
    if url and url.startswith("amqp"):
        assert not request.getfixturevalue("vhost4").queues()
