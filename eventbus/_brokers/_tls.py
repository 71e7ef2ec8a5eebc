"""Certificates, and the TLS settings made from them."""

from __future__ import annotations

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from actors.ports import Refusal
from eventbus._brokers._secret import Secret, absolute_path, reveal
from eventbus._errors import ConfigError, raise_problems

if TYPE_CHECKING:
    import ssl
    from collections.abc import Iterator

_FIELDS = ("ca_cert", "client_cert", "client_key")


@dataclass(frozen=True)
class Tls:
    """Whom to trust, and how to prove who we are. Each is a PEM file's path, or a `Secret` that
    holds PEM text, and is read anew at each connect.

    The broker's certificate and host name are always checked: against `ca_cert`, or without it
    against the system's authorities. `client_key` may be left out if `client_cert` includes it.
    """

    ca_cert: str | os.PathLike[str] | Secret | None = None
    client_cert: str | os.PathLike[str] | Secret | None = None
    client_key: str | os.PathLike[str] | Secret | None = None

    def __post_init__(self) -> None:
        problems: list[str] = []
        for name in _FIELDS:
            value = getattr(self, name)
            if value is not None and not isinstance(value, Secret):
                try:
                    object.__setattr__(self, name, absolute_path(value, f"Tls {name}"))
                except ConfigError as error:
                    problems += error.problems
        if self.client_key is not None and self.client_cert is None:
            problems.append("Tls has a client_key but no client_cert. Give both.")
        raise_problems(problems)


def ssl_context(tls: Tls | None) -> ssl.SSLContext:
    """A client's context that checks certificate and host name. Raises `Refusal`."""
    import ssl

    if tls is None:
        return ssl.create_default_context()
    with pem_files(tls) as (ca, cert, key):
        try:
            context = ssl.create_default_context(cafile=ca)
        except OSError as error:
            raise Refusal(
                f"The ca_cert {tls.ca_cert!r} cannot be used: {explain(error)}. "
                "Give a certificate in PEM form."
            ) from None
        try:
            if cert is not None:
                context.load_cert_chain(cert, key, password=_no_passphrase)
        except OSError as error:
            raise Refusal(
                f"The client_cert {tls.client_cert!r} and its client_key cannot be used: "
                f"{explain(error)}. Give a certificate and its own key, both in PEM form."
            ) from None
    return context


@contextmanager
def pem_files(tls: Tls | None) -> Iterator[tuple[str | None, str | None, str | None]]:
    """Paths to the CA, the certificate and the key, good within the block. Raises `Refusal`."""
    with ExitStack() as stack:
        ca, cert, key = (_path(getattr(tls, name, None), name, stack) for name in _FIELDS)
        yield ca, cert, key


def explain(error: OSError) -> str:
    """The cause of a socket's or OpenSSL's error, without codes and line numbers."""
    reason = getattr(error, "reason", None)
    words = reason.lower().replace("_", " ") if isinstance(reason, str) else None
    text = getattr(error, "verify_message", None) or words or error.strerror or str(error)
    return text.partition(" (_ssl.c")[0].rstrip(".") or type(error).__name__


def _no_passphrase() -> NoReturn:
    # Without this callback OpenSSL would ask on the terminal.
    raise Refusal("The client_key is encrypted. Give it without a passphrase, as a Secret.")


def _path(value: str | Secret | None, name: str, stack: ExitStack) -> str | None:
    if value is None:
        return None
    text = reveal(value if isinstance(value, Secret) else Secret.file(value), name)
    if "-----BEGIN" not in text:
        raise Refusal(f"The {name} {value!r} holds no PEM text, which starts with '-----BEGIN'.")
    # OpenSSL takes keys only from files. One in memory keeps the key off the disk.
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        descriptor = os.memfd_create(name)
        path = f"/proc/self/fd/{descriptor}"
    else:
        import tempfile

        descriptor, path = tempfile.mkstemp(suffix=".pem")
        stack.callback(os.unlink, path)
    stack.callback(os.close, descriptor)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(text.encode(errors="replace") + b"\n")
    return path
