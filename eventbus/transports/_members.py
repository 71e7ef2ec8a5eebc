"""What the transports that have partitioned groups say alike."""

import os
import socket


def new_member_name() -> str:
    """A name that tells an operator where the member runs. Containers may share host and id."""
    return f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"


def other_count(group: str, found: int | None, wanted: int | None) -> str:
    """Say that a group exists with another count of partitions, and how to change that."""
    has = f"{found} partitions" if found else "no partitions"
    return (
        f"The group {group!r} exists with {has}, and this bus asks for {wanted or 'none'}. Give "
        f"partitions={found}. To change the count, declare a group with a new name, unbind this "
        "one's patterns, let its members finish its events, and then start the new one's. See "
        '"Changing the count" in docs/partitions.md.'
    )
