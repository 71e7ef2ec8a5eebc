"""From a file's bytes to TOML's tables, however an editor saved them. Never quotes the file."""

from __future__ import annotations

import json
import re
import tomllib
from typing import Any

from eventbus._errors import ConfigError

_MAX_BYTES = 4 << 20
_MOST_PARTS = 256
"""Of a dotted key, for which tomllib takes quadratic time. No topic has as many words."""
_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DOTTED = re.compile(f"(?:{_PART}){{1,{_MOST_PARTS - 1}}}+({_PART})?")


def read_toml(path: str) -> dict[str, Any]:
    """Raises `ConfigError`."""
    try:
        with open(path, "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read: {error.strerror}. Check its path and permissions."
        ) from None
    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"{path} is too large for a configuration. Check its path.")
    text = raw.decode(json.detect_encoding(raw), errors="replace").lstrip("\ufeff")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if any(_DOTTED.findall(text)):
        raise ConfigError(f"{path} has a key of over {_MOST_PARTS} dotted parts. Check its path.")
    try:
        tables, why = tomllib.loads(text), None
        shown = repr(tables)
    except (ValueError, RecursionError) as error:
        tables, why = {}, str(error)  # The error holds the text, so it must not be our context.
    if why is not None:
        raise ConfigError(f"{path} is not valid TOML: {why}.{_hint(text, why)}")
    if not tables:
        raise ConfigError(f"{path} has no settings. Check that it was saved in full.")
    # Bytes of some other code page do no harm in a comment. In a value they would be a guess.
    if "\ufffd" in shown:
        raise ConfigError(f"{path} has a value that is not UTF-8 text. Save the file as UTF-8.")
    return tables


def _hint(text: str, why: str) -> str:
    if "\\" in why or "hex value" in why:
        return " Write a path with backslashes in single quotes: 'C:\\certs\\ca.pem'."
    if any(quote in text for quote in "\u201c\u201d\u2018\u2019"):
        return " Replace curly quotes with straight ones."
    if "\xa0" in text:
        return " Replace no-break spaces with plain ones."
    return " Text goes in quotes, and true and false are lower case." * ("Invalid value" in why)
