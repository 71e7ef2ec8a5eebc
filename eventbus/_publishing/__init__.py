"""From a call of `publish` to a producer, on the caller's thread: route, fit, admit."""
