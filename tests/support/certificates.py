"""A private certificate authority, with a server and a client certificate as PEM files."""

import ssl
from pathlib import Path

import trustme


class Certificates:
    """Write the files into `folder`. The server's certificate is good for `hosts` alone.

    The default leaves out 127.0.0.1, so connecting by address tests the host name check.
    """

    def __init__(self, folder: Path, hosts: tuple[str, ...] = ("localhost",)) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._authority = trustme.CA()
        self.ca_cert = folder / "ca.pem"
        self._authority.cert_pem.write_to_path(self.ca_cert)
        self.server_cert, self.server_key = self.issue("server", *hosts)
        self.client_cert, self.client_key = self.issue("client", "client.test")

    def issue(self, name: str, *hosts: str) -> tuple[Path, Path]:
        """Return the paths of a new certificate, whose common name is `name`, and of its key."""
        leaf = self._authority.issue_cert(*hosts, common_name=name)
        cert, key = self.folder / f"{name}.pem", self.folder / f"{name}.key"
        leaf.cert_chain_pems[0].write_to_path(cert)
        leaf.private_key_pem.write_to_path(key)
        return cert, key

    def client_context(self, identify: bool = False) -> ssl.SSLContext:
        """A context for other clients; with `identify` it presents the client certificate."""
        context = ssl.create_default_context(cafile=self.ca_cert)
        if identify:
            context.load_cert_chain(self.client_cert, self.client_key)
        return context
