"""A bus while it runs: its life cycle, publishing, subscribing, and the queues that it knows."""
