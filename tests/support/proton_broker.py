"""Qpid Proton's example broker: a second implementation of AMQP 1.0."""

import importlib.util
import sys

from tests.support import install
from tests.support.process import Process
from tests.support.server import Server


class ProtonBroker(Server):
    """Anonymous, in memory only, with plain addresses: a queue exists once it is named."""

    def __init__(self) -> None:
        if importlib.util.find_spec("proton") is None:
            raise install.MissingBroker("The Proton broker needs: pip install '.[amqp1]'")
        self._script = install.proton_broker()
        super().__init__()

    @property
    def url(self) -> str:
        return f"amqp1://{self.host}:{self.port}"

    def _launch(self) -> Process:
        # -P keeps the neighbouring examples from shadowing modules.
        command = [sys.executable, "-P", self._script, "--address", f"{self.host}:{self.port}"]
        return Process(command, log=self._log_file, cwd=self.folder)
