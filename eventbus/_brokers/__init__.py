"""Where brokers are, how to log in to them, and which of them a bus has."""
