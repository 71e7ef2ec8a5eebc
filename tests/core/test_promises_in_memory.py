"""Python 3.11 corrupts memory when two threads each give one object its `__dict__`."""

import gc
import subprocess
import sys

from actors import promise as promises
from eventbus import Receipt

RACE = """
import gc
from actors import promise as promises
from eventbus import Receipt

def new():
    receipt = Receipt()
    receipt.id = "id"
    return receipt

receipts = [new() for _ in range(100)]
promises.when_resolved(receipts[0], list)
for receipt in receipts:
    promises.resolve(receipt)
    receipt._reported = True
    assert dict not in map(type, gc.get_referents(receipt))
"""


def test_waiting_for_a_receipt_makes_no_dictionary():
    promises.when_resolved(receipt := Receipt(), list)
    assert dict not in map(type, gc.get_referents(receipt))


def test_nor_does_an_attribute_that_is_first_set_late_in_a_process():
    subprocess.run([sys.executable, "-c", RACE], check=True, timeout=60)
