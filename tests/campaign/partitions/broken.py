"""Hand-overs that are broken on purpose, so that the checker can be seen to catch each.

No option of the bus can break one, so each of these changes a class in its member's process.
"""

from actors.subscription.partitions import PartitionIntake
from eventbus.transports.amqp._partitions import PartitionConsumer


def hurry():
    """A member gives up a partition without waiting for the calls that run."""
    PartitionIntake._waits_for_any = lambda *_: False


def reverse():
    """A new owner takes the events that were handed back from last to first."""
    keyed = PartitionIntake.keyed
    PartitionIntake.keyed = lambda self, batch: keyed(
        self, batch[::-1] if batch and batch[0].redelivered else batch
    )


def leave_unsorted():
    """A new owner takes the events that were handed back as a quorum queue gives them."""
    finish = PartitionConsumer._finish_gathering

    def unsorted(self, gathered):
        self._returns.clear()
        finish(self, gathered)

    PartitionConsumer._finish_gathering = unsorted


BROKEN = {"hurried": hurry, "reversed": reverse, "unsorted": leave_unsorted}
