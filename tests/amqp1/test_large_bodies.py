import sys

import pytest

from tests.support.peak_memory import peak_megabytes


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_large_bodies_behind_a_slow_handler_stay_with_the_broker(site):
    for _ in range(200):
        site.channel.basic_publish("", "jobs", bytes(1_000_000))
    assert peak_megabytes(site.url, 80) < 150
