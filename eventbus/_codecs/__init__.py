"""From data to bodies and back. Nothing here unpickles, inflates or evaluates."""

from eventbus._codecs._formats import Codec, Format, Reader, resolve
from eventbus._codecs._media import BYTES, CLOUDEVENTS, JSON, MSGPACK, REFERENCE, TEXT

__all__ = [
    "BYTES",
    "CLOUDEVENTS",
    "JSON",
    "MSGPACK",
    "REFERENCE",
    "TEXT",
    "Codec",
    "Format",
    "Reader",
    "resolve",
]
