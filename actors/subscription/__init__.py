"""One subscription: its actor, the state machines that decide for it, and its workers."""
