"""From a call of `publish` to an inlet, on the caller's thread: route, fit, admit."""
