"""From a call of `subscribe` or `declare` to a change in the Plan."""
