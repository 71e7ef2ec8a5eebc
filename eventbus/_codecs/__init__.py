"""Encodes data as bodies, and decodes them. Nothing here unpickles, inflates or evaluates."""

from eventbus._codecs._formats import Codec, Format, resolve
from eventbus._codecs._media import BYTES, REFERENCE
from eventbus._codecs._objects import is_model
from eventbus._codecs._reader import Reader

__all__ = ["BYTES", "REFERENCE", "Codec", "Format", "Reader", "is_model", "resolve"]
