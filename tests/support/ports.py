"""Loopback ports that stay ours while their server is down."""

import random
import socket

HOST = "127.0.0.1"

# Below the ephemeral range, so that no outgoing connection takes a stopped broker's port, and
# clear of every broker's defaults, of which RabbitMQ's 25672 is the nearest.
_RANGE = range(26000, 32000)
_random = random.SystemRandom()  # Unaffected by a test's seed.
_claims: dict[int, socket.socket] = {}


def free_port() -> int:
    """Claim a TCP port on which nothing listens, until `release_port` or the end of the process.

    The claim is a UDP socket with the same number, which parallel test runs see and avoid.
    """
    for port in _random.sample(_RANGE, 200):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            claim.close()
        else:
            _claims[port] = claim
            return port
    raise OSError(f"Found no free loopback port in {_RANGE}.")


def release_port(port: int) -> None:
    if claim := _claims.pop(port, None):
        claim.close()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0
