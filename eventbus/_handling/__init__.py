"""From a delivery to a call of the application's handler, and from that call to its outcome."""
