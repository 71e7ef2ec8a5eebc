"""A quick, seeded run of the fuzz targets."""

import random

import pytest

from tests.fuzz.targets import SEEDS


def mutated(chance, seed):
    data = bytearray(seed)
    for _ in range(chance.randrange(4)):
        at, size = chance.randrange(len(data) + 1), chance.choice([0, 1, 1, 2, 8])
        pieces = [b"", chance.randbytes(size), b"\xff" * size, seed[at // 2 :][:size]]
        data[at : at + size] = chance.choice(pieces)
    return bytes(data)


@pytest.mark.parametrize("target", SEEDS, ids=lambda target: target.__name__)
def test_a_parser_raises_only_its_own_error_on_damaged_input(target):
    chance = random.Random(target.__name__)
    for _ in range(300 if target.__name__ == "configuration" else 3000):
        data = mutated(chance, chance.choice(SEEDS[target]))
        try:
            target(data)
        except Exception as error:
            raise AssertionError(f"{target.__name__} failed on {data!r}") from error
