"""Credentials that are kept outside the program."""

from __future__ import annotations

import codecs
import os
from dataclasses import dataclass
from typing import Literal

from actors.ports import Refusal
from eventbus._errors import ConfigError

_MAX_BYTES = 4 << 20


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
        if self._kind == "file":
            return self._read_file()
        value = os.environ.get(self._where)
        if value is None:
            raise ConfigError(f"The environment variable {self._where} is not set. Set it.")
        return value

    def _read_file(self) -> str:
        try:
            with open(self._where, "rb") as file:
                raw = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(
                f"The file {self._where} cannot be read: {error.strerror}. "
                "Check its path and permissions."
            ) from None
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
    """The text of a credential, while connecting: a missing one may yet appear."""
    if not isinstance(value, Secret):
        return value
    try:
        return value._read()
    except ConfigError as error:
        raise Refusal(f"No {what}. {error}") from None
