"""Member names and messages that all transports with partitioned groups share."""

import os
import socket


def new_member_name() -> str:
    """A member's host and pid, and a random suffix, since containers may share both."""
    return f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"


def other_count(group: str, found: int | None, wanted: int | None) -> str:
    """Say that a group exists with another count of partitions, and how to change that."""
    has = f"{found} partitions" if found else "no partitions"
    return (
        f"The group {group!r} exists with {has}, and this bus asks for {wanted or 'none'}. Give "
        f"partitions={found}. To change the count, move to a group with a new name while this "
        "one is drained, as 'Changing the count' in the manual's page on partitions shows."
    )
