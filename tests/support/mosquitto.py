"""A private Mosquitto."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from tests.support import install
from tests.support.certificates import Certificates
from tests.support.process import Process
from tests.support.server import Server


class Mosquitto(Server):
    """Mosquitto with its default limits. `port` is always a plain MQTT listener.

    With `persistence`, sessions survive `stop`; add "autosave_interval 1" and
    "autosave_on_changes true" to `config` for them to survive `kill`. `users` maps names to
    passwords and shuts out anonymous clients. `acl` is the text of an ACL file. `tls` adds a TLS
    listener, `websockets` a WebSocket one, and the two together a secure WebSocket one as well.
    The lines in `listener` follow each of them.
    """

    def __init__(
        self,
        *,
        persistence: bool = False,
        users: Mapping[str, str] | None = None,
        acl: str | None = None,
        tls: Certificates | None = None,
        require_client_cert: bool = False,
        websockets: bool = False,
        config: Sequence[str] = (),
        listener: Sequence[str] = (),
    ) -> None:
        self._program = install.mosquitto()
        super().__init__()
        self.tls_port = self._claim_port() if tls else None
        self.ws_port = self._claim_port() if websockets else None
        self.wss_port = self._claim_port() if websockets and tls else None

        lines = [f"allow_anonymous {'false' if users else 'true'}", *config]
        if os.geteuid() == 0:
            lines.append("user root")  # Or it becomes a user who cannot read the folder.
        if persistence:
            lines += ["persistence true", f"persistence_location {self.folder}/"]
        if users:
            passwords = self._write("passwords", *(f"{u}:{p}" for u, p in users.items()))
            subprocess.run([install.mosquitto("mosquitto_passwd"), "-U", passwords], check=True)
            lines.append(f"password_file {passwords}")
        if acl is not None:
            lines.append(f"acl_file {self._write('acl', acl)}")
        for port in self._ports:
            lines += [f"listener {port} {self.host}", *listener]
            if port in (self.ws_port, self.wss_port):
                lines += ["protocol websockets", "socket_domain ipv4"]
            if port in (self.tls_port, self.wss_port):
                lines += [
                    f"cafile {tls.ca_cert}",
                    f"certfile {tls.server_cert}",
                    f"keyfile {tls.server_key}",
                    f"require_certificate {str(require_client_cert).lower()}",
                ]
        self._config = self._write("mosquitto.conf", *lines)

    @property
    def url(self) -> str:
        return f"mqtt://{self.host}:{self.port}"

    @property
    def tls_url(self) -> str:
        assert self.tls_port, "Pass tls= for a TLS listener."
        return f"mqtts://localhost:{self.tls_port}"

    @property
    def ws_url(self) -> str:
        assert self.ws_port, "Pass websockets=True for a WebSocket listener."
        return f"ws://{self.host}:{self.ws_port}"

    @property
    def wss_url(self) -> str:
        assert self.wss_port, "Pass tls= and websockets=True for a secure WebSocket listener."
        return f"wss://localhost:{self.wss_port}"

    def _launch(self) -> Process:
        return Process([self._program, "-c", self._config], log=self._log_file, cwd=self.folder)
