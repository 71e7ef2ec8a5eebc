"""Names the members of partitioned groups."""

import itertools
import os
import socket

_numbers = itertools.count(1)


def new_member_name() -> str:
    """A name that tells an operator where the member runs. No two are alike on one host."""
    return f"{socket.gethostname()}:{os.getpid()}:{next(_numbers)}"
