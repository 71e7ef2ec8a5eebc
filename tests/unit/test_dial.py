"""Dialling and TLS, against listeners that each test starts on loopback."""

import os
import socket
import ssl
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from cryptography.hazmat.primitives import serialization

from actors.ports import Outage, Refusal
from eventbus._broker import Broker
from eventbus._credentials import Secret, Tls, pem_files, ssl_context
from eventbus._errors import ConfigError
from eventbus.transports._network import Dialer
from tests.support import Certificates


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(20)
        yield server


@pytest.fixture
def closed():
    """A port that is ours, and refuses."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder


@pytest.fixture
def greeter(listener, certificates, pool):
    """Greets one client over TLS, if it shows a certificate."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificates.ca_cert)
    context.load_cert_chain(certificates.server_cert, certificates.server_key)
    context.verify_mode = ssl.CERT_REQUIRED

    def serve():
        raw = listener.accept()[0]
        raw.settimeout(20)
        with context.wrap_socket(raw, server_side=True, do_handshake_on_connect=False) as sock:
            try:
                sock.do_handshake()
                sock.sendall(b"hi")
            finally:
                # Closing with unread input would reset the link before the client reads why.
                while socket.socket.recv(sock, 4096):
                    pass

    pool.submit(serve)
    return listener.getsockname()[1]


def address(sock):
    return f"127.0.0.1:{sock.getsockname()[1]}"


def greeting(url, **options):
    dialer = Dialer(Broker(url, **options))

    def attempt(endpoint):
        with dialer.dial(endpoint) as sock:
            return sock.recv(2)

    return dialer.first(attempt)


def test_the_first_host_that_answers_is_used(closed, listener):
    dialer = Dialer(Broker(f"amqp://{address(closed)}", failover=[address(listener)]))
    with dialer.first(dialer.dial) as sock:
        assert sock.getpeername() == listener.getsockname()
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert sock.gettimeout() == 10


def test_failed_dials_name_the_host_and_leave_no_socket_open(closed):
    before = psutil.Process().num_fds()
    errors = []
    for _ in range(20):
        with pytest.raises(Outage, match=f"amqp://{address(closed)}: Connection refused") as caught:
            greeting(f"amqp://u:hunter@{address(closed)}")
        errors.append(caught.value)
    assert "hunter" not in repr(errors)
    assert psutil.Process().num_fds() < before + 10


def test_a_refusal_tells_more_than_an_outage():
    def attempt(endpoint):
        raise Refusal("Bad password.") if endpoint.host == "b" else Outage(f"No {endpoint.host}.")

    with pytest.raises(Refusal, match=r"^Bad password\. No a\. No c\.$"):
        Dialer(Broker("amqp://a", failover=["b", "c"])).first(attempt)


def test_a_silent_host_times_out(listener):
    dialer = Dialer(Broker(f"amqps://{address(listener)}"))
    dialer.timeout = 0.05
    with pytest.raises(Outage, match="timed out"):
        dialer.first(dialer.dial)


@pytest.mark.parametrize("scheme", ["amqp", "amqps"])
def test_an_abort_ends_a_handshake_and_the_failover(listener, pool, scheme):
    dialer = Dialer(Broker(f"{scheme}://{address(listener)}", failover=[address(listener)]))
    dialer.timeout = 60

    def attempt(endpoint):
        with dialer.dial(endpoint) as sock:
            sock.sendall(b"hello")
            sock.recv(1)
            raise Outage("Hung up.")

    dialling = pool.submit(dialer.first, attempt)
    with listener.accept()[0] as peer:
        peer.recv(1)
        dialer.abort()
        with pytest.raises(Outage, match="called off"):
            dialling.result(20)


def test_mutual_tls_works_from_paths(greeter, certificates):
    tls = Tls(certificates.ca_cert, certificates.client_cert, certificates.client_key)
    assert greeting(f"amqps://localhost:{greeter}", tls=tls) == b"hi"


def test_mutual_tls_works_from_rotated_secrets(greeter, certificates, monkeypatch, tmp_path):
    bundle = tmp_path / "client.pem"
    text = certificates.client_cert.read_text() + certificates.client_key.read_text()
    bundle.write_text(text, encoding="utf-8-sig", newline="\r\n")
    tls = Tls(Secret.env("BUS_TEST_CA"), Secret.file(bundle))
    with pytest.raises(Refusal, match=r"No ca_cert.*BUS_TEST_CA"):
        ssl_context(tls)
    monkeypatch.setenv("BUS_TEST_CA", certificates.ca_cert.read_text())
    assert greeting(f"amqps://localhost:{greeter}", tls=tls) == b"hi"


def test_the_certificate_is_checked_by_default(greeter):
    with pytest.raises(Refusal, match=r"not trusted.*ca_cert"):
        greeting(f"amqps://localhost:{greeter}")


def test_another_authority_is_refused(greeter, tmp_path):
    with pytest.raises(Refusal, match="not trusted"):
        greeting(f"amqps://localhost:{greeter}", tls=Tls(Certificates(tmp_path).ca_cert))


def test_the_host_name_is_checked(greeter, certificates):
    with pytest.raises(Refusal, match="mismatch"):
        greeting(f"amqps://127.0.0.1:{greeter}", tls=Tls(certificates.ca_cert))


def test_a_missing_client_certificate_is_a_refusal(greeter, certificates):
    with pytest.raises(Refusal, match="client_cert"):
        greeting(f"amqps://localhost:{greeter}", tls=Tls(certificates.ca_cert))


def test_a_plain_listener_is_told_from_an_outage(listener, pool):
    dialling = pool.submit(greeting, f"amqps://{address(listener)}")
    with listener.accept()[0] as peer:
        peer.sendall(b"AMQP\0\0\x09\x01")
        with pytest.raises(Refusal, match="does not speak TLS"):
            dialling.result(20)


def test_unusable_pem_is_named(certificates, tmp_path):
    key = serialization.load_pem_private_key(certificates.client_key.read_bytes(), None)
    locked = serialization.BestAvailableEncryption(b"passphrase")
    (tmp_path / "locked").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
    )
    (tmp_path / "junk").write_text("junk")
    for tls, complaint in [
        (Tls(tmp_path / "absent"), "No ca_cert.*absent"),
        (Tls(tmp_path / "junk"), "holds no PEM"),
        (Tls(certificates.client_key), "ca_cert .* cannot be used"),
        (Tls(None, certificates.client_cert, certificates.server_key), "mismatch"),
        (Tls(None, certificates.client_cert, tmp_path / "locked"), "encrypted"),
    ]:
        with pytest.raises(Refusal, match=complaint):
            ssl_context(tls)


def test_a_key_given_in_place_of_its_path_is_refused_and_not_shown(certificates):
    key = certificates.client_key.read_text()
    with pytest.raises(ConfigError, match=r"Secret\.env") as caught:
        Tls(client_key=key)
    assert len(caught.value.problems) == 2
    assert key.splitlines()[1] not in str(caught.value)


def test_without_files_in_memory_a_key_is_private_and_removed(certificates, monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pem_files(Tls(None, certificates.client_cert, certificates.client_key)) as (ca, _, key):
        assert ca is None
        assert os.stat(key).st_mode & 0o777 == 0o600
    assert not list(tmp_path.iterdir())
