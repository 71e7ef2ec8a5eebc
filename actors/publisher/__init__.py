"""Publishing to one broker: the buffer that callers fill, and the actor that empties it."""
