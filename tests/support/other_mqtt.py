"""Private MQTT 3.1.1 brokers that the bus was not designed on."""

from tests.support import install
from tests.support.process import Process
from tests.support.server import Server

_AEDES = """
import { createServer } from 'node:net'
import { Aedes } from 'aedes'

const broker = await Aedes.createBroker()
createServer({ noDelay: true }, broker.handle).listen(Number(process.argv[2]), process.argv[1])
"""


class _Mqtt311(Server):
    @property
    def url(self) -> str:
        return f"mqtt://{self.host}:{self.port}?mqtt_version=3.1.1"


class Aedes(_Mqtt311):
    """aedes with its defaults, which keep sessions in memory."""

    def __init__(self) -> None:
        self._modules = install.aedes()
        super().__init__()

    def _launch(self) -> Process:
        command = ["node", "--input-type=module", "--eval", _AEDES, self.host, str(self.port)]
        return Process(command, log=self._log_file, cwd=self._modules)


class Nats(_Mqtt311):
    """nats-server with its MQTT listener on `port`, and JetStream, which that needs."""

    def __init__(self) -> None:
        self._program = install.nats()
        super().__init__()
        self._config = self._write(
            "nats.conf",
            "server_name: tests",
            f"listen: {self.host}:{self._claim_port()}",
            f'jetstream {{ store_dir: "{self.folder}" }}',
            f"mqtt {{ listen: {self.host}:{self.port} }}",
        )

    def _launch(self) -> Process:
        return Process([self._program, "-c", self._config], log=self._log_file, cwd=self.folder)
