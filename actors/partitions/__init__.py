"""Partitioned groups: which member owns which partition, and the Channels that act on that."""
