"""Reads messages as a subscription does."""

from actors.model import NOWHERE, Delivery, Message
from eventbus import Event
from eventbus._codecs import resolve
from eventbus._executors.decode import Decoding, EventDecoder


def receive(message, kind=None, codec=None, own="json"):
    """The event, or the cause of its dead letter."""
    decoder = EventDecoder(Decoding((), codec and resolve(codec), (resolve(own),), None, kind))
    # The first fills the caches, and the second takes the fast path if it can.
    first, second = (decoder.event(0, Delivery(NOWHERE, 1, message), None) for _ in range(2))
    assert type(first) is type(second)
    return second


def data(message, kind=None, codec=None, own="json"):
    event = receive(message, kind, codec, own)
    assert isinstance(event, Event), event
    return event.data


def error(message, kind=None, codec=None):
    cause = receive(message, kind, codec)
    assert not isinstance(cause, Event), cause
    assert cause.reason == "undecodable"
    return cause.error


def sent(value, codec="json"):
    return Message("t", *resolve(codec).encode(value))
