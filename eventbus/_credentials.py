"""`Secret` and `Tls`: passwords, certificates and keys, which are read anew at each connect."""

from __future__ import annotations

import codecs
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, NoReturn

from actors.ports import Refusal
from eventbus._errors import ConfigError, raise_problems
from eventbus._validation import caught

if TYPE_CHECKING:
    import ssl

_MAX_BYTES = 4 << 20
_TLS_FIELDS = ("ca_cert", "client_cert", "client_key")


@dataclass(frozen=True, repr=False)
class Secret:
    """Where to find a credential. It is read anew at each connect, so it can be rotated."""

    _kind: Literal["env", "file"]
    _where: str

    @classmethod
    def env(cls, name: str) -> Secret:
        """The value of an environment variable."""
        if not isinstance(name, str) or not name or "=" in name or not name.isprintable():
            raise ConfigError("Secret.env takes the name of a variable, such as 'BROKER_PASSWORD'.")
        return cls("env", name)

    @classmethod
    def file(cls, path: str | os.PathLike[str]) -> Secret:
        """The text of a file, without a byte order mark or final line breaks."""
        return cls("file", absolute_path(path, "The argument of Secret.file"))

    def _read(self) -> str:
        """Its value now. Raises `ConfigError` if there is none."""
        if self._kind == "env":
            if (value := os.environ.get(self._where)) is None:
                raise ConfigError(f"The environment variable {self._where} is not set. Set it.")
            return value
        try:
            with open(self._where, "rb") as file:
                raw = file.read(_MAX_BYTES + 1)
        except OSError as error:
            cause = f"The file {self._where} cannot be read: {error.strerror}."
            raise ConfigError(f"{cause} Check its path and permissions.") from None
        if len(raw) > _MAX_BYTES:
            raise ConfigError(f"The file {self._where} is too large for a secret. Check its path.")
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = raw.decode("utf-16" if wide else "utf-8-sig")
            return text.replace("\r\n", "\n").rstrip("\r\n")
        except UnicodeError:
            pass  # That error holds the secret, so it must not become the context of ours.
        raise ConfigError(f"The file {self._where} is not text. Save it as UTF-8.")

    def __repr__(self) -> str:
        return f"Secret.{self._kind}({self._where!r})"


def absolute_path(path: object, what: str) -> str:
    """A path that stays right when the program changes its directory."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise ConfigError(f"{what} must be a path, not {type(path).__name__}.")
    if not text or "-----BEGIN" in text or "\n" in text or "\0" in text:
        raise ConfigError(
            f"{what} must be the path of a file. For text that is not in a file, use Secret.env."
        )
    return os.path.abspath(os.path.expanduser(text))


def reveal(value: str | Secret, what: str) -> str:
    """The text of a credential. A missing one is a `Refusal`, so connecting is tried again."""
    if not isinstance(value, Secret):
        return value
    try:
        return value._read()
    except ConfigError as error:
        raise Refusal(f"No {what}. {error}") from None


@dataclass(frozen=True)
class Tls:
    """The certificate authority to trust, and the client's own certificate and key. Each is a PEM
    file's path, or a `Secret` that holds PEM text, and is read anew at each connect.

    The broker's certificate and host name are always checked: against `ca_cert`, or without it
    against the system's authorities. `client_key` may be left out if `client_cert` includes it.
    """

    ca_cert: str | os.PathLike[str] | Secret | None = None
    client_cert: str | os.PathLike[str] | Secret | None = None
    client_key: str | os.PathLike[str] | Secret | None = None

    def __post_init__(self) -> None:
        problems: list[str] = []
        for name in _TLS_FIELDS:
            problems += caught(partial(self._make_absolute, name))
        if self.client_key is not None and self.client_cert is None:
            problems.append("Tls has a client_key but no client_cert. Give both.")
        raise_problems(problems)

    def _make_absolute(self, name: str) -> None:
        if not isinstance(path := getattr(self, name), Secret | None):
            object.__setattr__(self, name, absolute_path(path, f"Tls {name}"))


def ssl_context(tls: Tls | None) -> ssl.SSLContext:
    """A client's context that checks certificate and host name. Raises `Refusal`."""
    import ssl

    if tls is None:
        return ssl.create_default_context()
    with pem_files(tls) as (ca, cert, key):
        try:
            context = ssl.create_default_context(cafile=ca)
        except OSError as error:
            cause = f"The ca_cert {tls.ca_cert!r} cannot be used: {explain(error)}."
            raise Refusal(f"{cause} Give a certificate in PEM form.") from None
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
    """Paths to the CA, the certificate and the key, valid within the block. Raises `Refusal`."""
    with ExitStack() as stack:
        ca, cert, key = (_path(getattr(tls, name, None), name, stack) for name in _TLS_FIELDS)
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
