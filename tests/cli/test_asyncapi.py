import json

PROGRAM = """
from eventbus.aio import AsyncBus

async def make_bus():
    print("starting")
    bus = AsyncBus("amqp://rabbit.invalid", name="shop")
    bus.subscribe("orders.created", print)
    return bus
"""


def test_asyncapi_prints_the_document_and_nothing_else(cli, tmp_path):
    (tmp_path / "shop.py").write_text(PROGRAM)
    done = cli("asyncapi", "shop:make_bus")
    assert (done.returncode, done.stderr) == (0, "starting\n")
    assert list(json.loads(done.stdout)["operations"]) == ["receive.orders.created"]
    assert cli("asyncapi", "shop:missing").returncode == 2
