"""Encodes data as bodies, and decodes them. Nothing here unpickles, inflates or evaluates."""

from eventbus._codecs._formats import Codec, Format, Reader, resolve
from eventbus._codecs._media import BYTES, REFERENCE

__all__ = ["BYTES", "REFERENCE", "Codec", "Format", "Reader", "resolve"]
