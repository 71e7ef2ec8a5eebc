"""A quick, seeded run of the fuzz targets."""

import random

import pytest

from tests.fuzz.seeds import SEEDS
from tests.fuzz.targets import TARGETS


def mutated(chance, seed):
    data = bytearray(seed)
    for _ in range(chance.randrange(4)):
        at, size = chance.randrange(len(data) + 1), chance.choice([0, 1, 1, 2, 8])
        pieces = [b"", chance.randbytes(size), b"\xff" * size, seed[at // 2 :][:size]]
        data[at : at + size] = chance.choice(pieces)
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_keeps_its_promises_on_damaged_input(name):
    chance = random.Random(name)
    for _ in range(300 if name == "configuration" else 2000):
        data = mutated(chance, chance.choice(SEEDS[name]))
        try:
            TARGETS[name](data)
        except Exception as error:
            raise AssertionError(f"{name} failed on {data!r}") from error
