"""`Secret` and `Tls`: passwords, certificates and keys, which are read anew at each connect."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from actors.ports import Refusal
from eventbus import _lazy
from eventbus._errors import ConfigError, raise_problems
from eventbus._validation import caught, unquoted

_MAX_BYTES = 4 << 20
_TLS_FIELDS = ("ca_cert", "client_cert", "client_key")
_PEM, _PEM_IN_BASE64 = "-----BEGIN", "LS0tLS1CRUdJTi"
_SERVER_NAME = r"(?=.{1,253}$)(([\w-]{1,63}\.)*[\w-]{1,63}|([\dA-Fa-f]*:){2,7}[\dA-Fa-f.]*)"


@dataclass(frozen=True, repr=False)
class Secret:
    """Where to find a credential. It is read anew at each connect, so it can be rotated."""

    _kind: Literal["env", "file"]
    _where: str

    @classmethod
    def env(cls, name: str) -> Secret:
        """The value of an environment variable, without a byte order mark or final line breaks."""
        if not isinstance(name, str) or not name or "=" in name or not name.isprintable():
            raise ConfigError("Secret.env takes the name of a variable, such as 'BROKER_PASSWORD'.")
        return cls("env", name)

    @classmethod
    def file(cls, path: str | os.PathLike[str]) -> Secret:
        """The text of a file, without a byte order mark or final line breaks."""
        return cls("file", absolute_path(path, "The argument of Secret.file"))

    def _read(self) -> str:
        """Read the secret's current value. Raises `ConfigError` if there is none."""
        raw = self._read_variable() if self._kind == "env" else self._read_file()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = raw.decode("utf-16" if wide else "utf-8-sig")
            return text.replace("\r\n", "\n").rstrip("\r\n")
        except UnicodeError:
            pass  # That error holds the secret, so it must not become the context of ours.
        raise ConfigError(
            f"The {'variable' if self._kind == 'env' else 'file'} {self._where} is not text. Save "
            "it as UTF-8, or convert a certificate or key from DER or PKCS #12 to PEM."
        )

    def _read_variable(self) -> bytes:
        if (value := os.environ.get(self._where)) is None:
            raise ConfigError(f"The environment variable {self._where} is not set. Set it.")
        return value.encode(errors="surrogateescape")

    def _read_file(self) -> bytes:
        try:
            with open(self._where, "rb") as file:
                raw = file.read(_MAX_BYTES + 1)
        except OSError as error:
            cause = f"The file {self._where} cannot be read: {error.strerror}."
            raise ConfigError(f"{cause} Check its path and permissions.") from None
        if len(raw) > _MAX_BYTES:
            raise ConfigError(f"The file {self._where} is too large for a secret. Check its path.")
        return raw

    def __repr__(self) -> str:
        return f"Secret.{self._kind}({self._where!r})"


def absolute_path(path: object, what: str) -> str:
    """Check a path and make it absolute, so that it survives a change of directory."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise ConfigError(f"{what} must be a path, not {type(path).__name__}.")
    if _PEM in text or _PEM_IN_BASE64 in text:
        raise ConfigError(
            f"{what} is PEM text, and must be the path of a file. Save the text in one, or name "
            "the variable that holds it with Secret.env."
        )
    if not text or "\n" in text or "\0" in text:
        raise ConfigError(
            f"{what} must be the path of a file, with no line break. For text that is not in a "
            "file, use Secret.env."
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
    key_password: str | Secret | None = field(default=None, repr=False)
    """The password of an encrypted key."""
    server_name: str | None = None
    """The name to ask for (SNI) and to find in the certificate, in place of each URL's host."""
    alpn: str | Sequence[str] | None = None
    """The application protocols to offer, in order of preference."""
    context: _lazy.SSLContext | None = None
    """An `SSLContext` to use unchanged, with its own checks. Only `server_name` can go with it."""

    def __post_init__(self) -> None:
        problems: list[str] = []
        for name in _TLS_FIELDS:
            problems += caught(partial(self._make_absolute, name))
        if isinstance(alpn := self.alpn, str | list | tuple):
            object.__setattr__(self, "alpn", (alpn,) if isinstance(alpn, str) else tuple(alpn))
        raise_problems([*problems, *self._option_problems()])

    @property
    def _may_identify(self) -> bool:
        """Whether a client certificate may be shown. A context does not tell if it holds one."""
        return self.client_cert is not None or self.context is not None

    def _file_problems(self) -> list[str]:
        """The current problems of the TLS files. This reads no variable and opens no socket."""
        problems = []
        for name in (*_TLS_FIELDS, "key_password"):
            value, is_pem = getattr(self, name), name in _TLS_FIELDS
            if value._kind == "file" if isinstance(value, Secret) else value and is_pem:
                try:
                    (_pem if is_pem else reveal)(value, name)
                except Refusal as refusal:
                    problems.append(str(refusal))
        return problems

    def _make_absolute(self, name: str) -> None:
        if not isinstance(path := getattr(self, name), Secret | None):
            object.__setattr__(self, name, absolute_path(path, f"Tls {name}"))

    def _option_problems(self) -> Iterator[str]:
        password: object = self.key_password
        if not isinstance(password, str | Secret | None):
            yield f"Tls key_password must be a str or a Secret, not {type(password).__name__}."
        if self.server_name is not None and not _fits(_SERVER_NAME, self.server_name):
            yield "Tls server_name must be a host name alone, such as 'broker.example.com'."
        protocols = self.alpn if isinstance(self.alpn, tuple) else (self.alpn,)
        if self.alpn is not None and not all(_fits("[!-~]{1,255}", one) for one in protocols):
            yield "Tls alpn must be a list of protocol names in ASCII, such as ['x-amzn-mqtt-ca']."
        if self.context is None:
            for name in ("client_key", "key_password"):
                if getattr(self, name) is not None and self.client_cert is None:
                    yield f"Tls has a {name} but no client_cert. Give both."
            return
        import ssl

        context: object = self.context
        if not isinstance(context, ssl.SSLContext):
            yield f"Tls context must be an ssl.SSLContext, not {type(context).__name__}."
        for name in (*_TLS_FIELDS, "key_password", "alpn"):
            if getattr(self, name) is not None:
                yield f"Tls uses a context as it is, so {name} would do nothing. Set it on that."


def _fits(pattern: str, value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII) is not None


def ssl_context(tls: Tls | None) -> _lazy.SSLContext:
    """The user's context, or one that checks certificate and host name. Raises `Refusal`."""
    import ssl

    tls = tls or Tls()
    if tls.context is not None:
        return tls.context
    with pem_files(tls) as (ca, cert, key):
        try:
            context = ssl.create_default_context(cafile=ca)
        except OSError as error:
            cause = f"The ca_cert {tls.ca_cert!r} cannot be used: {explain(error)}."
            raise Refusal(f"{cause} Give a certificate in PEM form.") from None
        if cert is not None:
            _load_identity(context, tls, cert, key)
    # Python 3.13 sets this flag, which refuses an authority from a plain `openssl req -x509`.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if tls.alpn:
        context.set_alpn_protocols(tls.alpn)
    return context


def _load_identity(context: _lazy.SSLContext, tls: Tls, cert: str, key: str | None) -> None:
    encrypted = False

    def password() -> str:
        # Without this callback OpenSSL would ask on the terminal.
        nonlocal encrypted
        encrypted = True
        if tls.key_password is None:
            raise Refusal(
                "The client_key is encrypted. Give its password as Tls(key_password=...)."
            )
        return reveal(tls.key_password, "key_password")

    try:
        context.load_cert_chain(cert, key, password)
    except (OSError, ValueError) as error:
        mismatch = getattr(error, "reason", None) in (
            "KEY_VALUES_MISMATCH",
            "NO_CERTIFICATE_ASSIGNED",
        )
        if not isinstance(error, OSError) or (encrypted and not mismatch):
            raise Refusal("The key_password does not decrypt the client_key. Check it.") from None
        raise Refusal(
            f"The client_cert {tls.client_cert!r} and its client_key cannot be used: "
            f"{explain(error)}. Give a certificate and its own key, both in PEM form."
        ) from None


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


def _pem(value: str | Secret, name: str) -> str:
    """Read PEM text, and repair line breaks that a secret store has mangled. Raises `Refusal`."""
    text = unquoted(reveal(value if isinstance(value, Secret) else Secret.file(value), name))
    if text.startswith(_PEM_IN_BASE64):
        raise Refusal(f"The {name} {value!r} holds PEM text in base64. Decode it: base64 -d.")
    if _PEM not in text:
        raise Refusal(f"The {name} {value!r} holds no PEM text, which starts with '{_PEM}'.")
    lines = re.split(r"(?:\\{1,2}r)?\\{1,2}n|[\r\n]", text)
    if len(lines) == 1:  # Its line breaks have become spaces, or nothing.
        lines = re.findall(r"-----[A-Z\d ]+-----|[^\s-]+", text)
    return "\n".join(line.strip("\ufeff \t") for line in lines)


def _path(value: str | Secret | None, name: str, stack: ExitStack) -> str | None:
    if value is None:
        return None
    text = _pem(value, name)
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
