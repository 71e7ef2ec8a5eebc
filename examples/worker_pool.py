"""A daemon that hashes passphrases in two processes, until SIGTERM or Ctrl-C.

    BROKER=amqp://localhost python examples/worker_pool.py

Start it on more machines to share the work. With no BROKER it runs in one process. Either way it
gives itself a few jobs.
"""

import hashlib
import logging
import os
from dataclasses import dataclass

from eventbus import Bus, Event, Reject, Retry

bus = Bus(os.environ.get("BROKER"), name="hasher")


@dataclass
class Job:
    user: str
    passphrase: str


@bus.on(
    "hash.wanted",
    group="hashers",
    workers=2,
    processes=True,
    key=lambda event: event.data.user,  # One user's jobs run in order.
    timeout=30,
    retry=Retry(attempts=3),
)
def hash_passphrase(event: Event[Job]) -> None:
    job = event.data
    if not job.passphrase:
        raise Reject("The passphrase is empty.")
    salt = os.urandom(16)
    digest = hashlib.pbkdf2_hmac("sha256", job.passphrase.encode(), salt, 100_000)
    bus.publish("hash.done", {"user": job.user, "salt": salt.hex(), "hash": digest.hex()})


@bus.on("hash.done")
def show(event: Event) -> None:
    print("hashed for", event.data["user"], flush=True)


if __name__ == "__main__":  # The worker processes import this file, and must not run the bus.
    logging.basicConfig(level=logging.INFO)
    for user in ("ada", "brian", "grace"):
        bus.publish("hash.wanted", Job(user, "correct horse"))
    bus.run()
