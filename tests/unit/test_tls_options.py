"""The options of `Tls`, and certificates as tools make them and secret stores return them."""

import base64
import contextlib
import os
import socket
import ssl
import subprocess
import textwrap
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from actors.ports import Outage, Refusal
from eventbus import Broker, ConfigError, Secret, Tls
from eventbus._credentials import ssl_context
from eventbus.transports._network import Dialer


def openssl(folder, *commands):
    for command in commands:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def handshake(certificates):
    """Dial a TLS listener once. Returns the name that it was asked for, and the agreed protocol."""

    def handshake(tls, host="localhost", identity=None):
        names, context = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*identity or (certificates.server_cert, certificates.server_key))
        context.set_alpn_protocols(["second"])
        context.sni_callback = lambda _, name, __: (
            ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME if name == "none.test" else names.append(name)
        )

        def serve():
            with listener.accept()[0] as raw, contextlib.suppress(OSError):
                raw.settimeout(20)
                with context.wrap_socket(raw, server_side=True) as sock:
                    sock.recv(1)

        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
            listener.settimeout(20)
            pool.submit(serve)
            dialer = Dialer(Broker(f"amqps://{host}:{listener.getsockname()[1]}", tls=tls))
            with dialer.first(dialer.dial) as sock:
                return names[0], sock.selected_alpn_protocol()

    return handshake


def test_server_name_is_asked_for_and_checked_and_alpn_is_offered(handshake, certificates):
    ca = certificates.ca_cert
    tls = Tls(ca, server_name="localhost", alpn=["first", "second"])
    assert handshake(tls, "127.0.0.1") == ("localhost", "second")
    assert handshake(Tls(ca, alpn="second")) == ("localhost", "second")
    with pytest.raises(Refusal, match=r"mismatch.*other\.test.*server_name"):
        handshake(Tls(ca, server_name="other.test"))


def test_a_name_that_the_broker_does_not_serve_is_a_refusal(handshake):
    with pytest.raises(Refusal, match=r"unrecognized name.*server_name"):
        handshake(Tls(server_name="none.test"))


def test_a_protocol_that_the_broker_does_not_speak_is_a_refusal():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(20)
        dialer = Dialer(Broker(f"wss://127.0.0.1:{listener.getsockname()[1]}", tls=Tls(alpn="a")))
        dialling = pool.submit(dialer.first, dialer.dial)
        with listener.accept()[0] as peer:
            peer.sendall(b"\x15\3\3\0\2\2\x78")  # The alert no_application_protocol.
            with pytest.raises(Refusal, match="alpn"):
                dialling.result(20)


def test_a_context_is_used_as_it_is(handshake):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.verify_flags = flags = context.verify_flags | ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["second"])
    assert handshake(Tls(context=context, server_name="other.test")) == ("other.test", "second")
    assert (context.verify_flags, context.check_hostname) == (flags, False)


def test_an_authority_from_plain_openssl_is_trusted_where_python_is_strict(
    handshake, tmp_path, monkeypatch
):
    def as_in_3_13(*, create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_3_13)
    openssl(
        tmp_path,
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=Authority -keyout ca.key -out ca.pem",
        "req -newkey rsa:2048 -nodes -subj /CN=localhost -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -CAcreateserial -out server.pem",
    )
    ca, identity = tmp_path / "ca.pem", (tmp_path / "server.pem", tmp_path / "server.key")
    assert handshake(Tls(ca), identity=identity) == ("localhost", None)
    with pytest.raises(Refusal, match="mismatch"):
        handshake(Tls(ca), "127.0.0.1", identity)
    with pytest.raises(Refusal, match="not trusted"):
        handshake(None, identity=identity)
    monkeypatch.setenv("SSL_CERT_FILE", str(ca))
    assert handshake(None, identity=identity) == ("localhost", None)


def test_an_expired_certificate_is_not_blamed_on_its_authority(handshake, tmp_path):
    authority, (ca, server) = trustme.CA(), (tmp_path / "ca.pem", tmp_path / "server.pem")
    authority.cert_pem.write_to_path(ca)
    leaf = authority.issue_cert("localhost", not_after=trustme.DEFAULT_NOT_BEFORE.replace(day=2))
    leaf.private_key_and_cert_chain_pem.write_to_path(server)
    with pytest.raises(Refusal, match=r"expired\. Have it renewed"):
        handshake(Tls(ca), identity=[server])


@pytest.mark.parametrize("form", ["", "-traditional"])
def test_an_encrypted_key_needs_its_password_and_never_asks(
    certificates, tmp_path, monkeypatch, form
):
    for name, key in (("own", certificates.client_key), ("other", certificates.server_key)):
        openssl(tmp_path, f"pkey -in {key} {form} -aes256 -passout pass:hunter -out {name}")
    files = (None, certificates.client_cert, tmp_path / "own")
    monkeypatch.setenv("BUS_TEST_PASSWORD", "hunter\n")
    for password in ("hunter", Secret.env("BUS_TEST_PASSWORD")):
        assert ssl_context(tls := Tls(*files, key_password=password)).check_hostname
        assert "hunter" not in repr(Broker("mqtts://h", tls=tls))
    for tls, complaint in [
        (Tls(*files), "encrypted.*key_password"),
        (Tls(*files, key_password="hunter2"), "key_password does not decrypt"),
        (Tls(*files, key_password="hunter" * 500), "key_password does not decrypt"),
        (Tls(*files, key_password=Secret.env("BUS_TEST_UNSET")), "No key_password"),
        (Tls(*files[:2], tmp_path / "other", "hunter"), "mismatch"),
    ]:
        with pytest.raises(Refusal, match=complaint) as caught:
            ssl_context(tls)
        assert "hunter" not in str(caught.value)


PASTED = {
    "literal": lambda pem: pem.replace("\n", "\\n"),
    "literal CRLF in quotes": lambda pem: '"' + pem.replace("\n", "\\r\\n") + '"',
    "escaped twice": lambda pem: pem.replace("\n", "\\\\n"),
    "spaces": lambda pem: pem.replace("\n", " "),
    "joined": lambda pem: pem.replace("\n", ""),
    "indented": lambda pem: textwrap.indent(pem, "    "),
    "Windows": lambda pem: "\ufeff" + pem.replace("\n", "\r\n"),
    "quoted": lambda pem: f"'{pem}'\n",
    "with comments": lambda pem: f"# From C:\\new\nBag Attributes\n    friendlyName: a\n{pem}",
}


@pytest.mark.parametrize("paste", PASTED.values(), ids=PASTED)
def test_pem_is_read_whatever_became_of_its_lines(certificates, monkeypatch, paste):
    authorities = certificates.ca_cert.read_text() + trustme.CA().cert_pem.bytes().decode()
    identity = certificates.client_cert.read_text() + certificates.client_key.read_text()
    monkeypatch.setenv("BUS_TEST_CA", paste(authorities))
    monkeypatch.setenv("BUS_TEST_CLIENT", paste(identity))
    context = ssl_context(Tls(Secret.env("BUS_TEST_CA"), Secret.env("BUS_TEST_CLIENT")))
    assert len(context.get_ca_certs()) == 2


def test_an_authority_that_is_commented_out_stays_out(certificates, tmp_path):
    retired = textwrap.indent(trustme.CA().cert_pem.bytes().decode(), "# ")
    (tmp_path / "ca.pem").write_text(retired + certificates.ca_cert.read_text())
    assert len(ssl_context(Tls(tmp_path / "ca.pem")).get_ca_certs()) == 1


@pytest.mark.parametrize("value", ["word\n", "\ufeffword\r\n", "word\r"])
def test_a_variable_reads_as_clean_as_a_file(monkeypatch, value):
    monkeypatch.setenv("BUS_TEST_PASSWORD", value)
    assert Secret.env("BUS_TEST_PASSWORD")._read() == "word"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"ca_cert": "-----BEGIN X-----\\nhunter"}, r"is PEM text.*Secret\.env"),
        ({"ca_cert": base64.b64encode(b"-----BEGIN X").decode() + "hunter"}, "is PEM text"),
        ({"ca_cert": "ca.pem\n"}, "no line break"),
        ({"key_password": "hunter"}, "no client_cert"),
        ({"client_cert": "a", "key_password": b"hunter"}, "a str or a Secret"),
        *(({"server_name": name}, "host name alone") for name in ("", ".a", "a:1", "a" * 64, 7)),
        *(({"alpn": names}, "protocol names") for names in ("", [""], [b"mqtt"], ["é"], 7)),
        ({"context": True}, "must be an ssl.SSLContext"),
        (
            {"context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "alpn": "a"},
            "alpn would do nothing",
        ),
    ],
)
def test_a_bad_option_is_refused_with_the_fix(options, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        Tls(**options)
    assert len(caught.value.problems) == 1
    assert "hunter" not in str(caught.value)


def test_the_annotations_resolve():
    assert "context" in typing.get_type_hints(Tls)


def test_the_problems_of_files_are_listed_and_variables_are_left_alone(certificates, tmp_path):
    pem = certificates.ca_cert.read_bytes()
    (tmp_path / "der").write_bytes(ssl.PEM_cert_to_DER_cert(pem.decode()))
    (tmp_path / "base64").write_bytes(base64.b64encode(pem))
    tls = Tls(tmp_path / "der", Secret.file(tmp_path / "base64"), tmp_path, Secret.file("absent"))
    causes = ["from DER", "in base64", "cannot be read", f"{os.path.abspath('absent')} cannot"]
    assert all(cause in text for cause, text in zip(causes, tls._file_problems(), strict=True))
    assert Tls(certificates.ca_cert, Secret.env("BUS_TEST_UNSET"), None, "a")._file_problems() == []


def test_a_connection_timeout_that_was_meant_as_seconds_is_named():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dialer = Dialer(
            Broker(f"amqps://127.0.0.1:{silent.getsockname()[1]}?connection_timeout=30")
        )
        with pytest.raises(Outage, match=r"timed out.*milliseconds"):
            dialer.first(dialer.dial)
