"""A channel handle for tests that drive a transport with no actors."""

from types import SimpleNamespace

from actors.messages import ChannelHandle


def handle_for(queue, window, tell):
    """A handle that calls `tell` with each message for its Channel."""
    return ChannelHandle("", queue, SimpleNamespace(tell=tell), window=window)
