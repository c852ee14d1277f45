import asyncio
import gc
import logging
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.load import end_in_every_way, run_concurrently

STREAMS = 10_000
EXPECTED = {"whole": 9_500, "cut": 500}


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "antiloop")


async def looping_numbers(reader):
    await reader.aclose()
    return sorted([event.metadata["number"] async for event in reader])


async def test_ten_thousand_concurrent_streams(service):
    reader = service.events()
    assert await run_concurrently(service, range(STREAMS)) == EXPECTED
    assert await looping_numbers(reader) == list(range(0, STREAMS, 20))


def test_the_same_from_sixteen_threads(service):
    reader = service.events()
    with ThreadPoolExecutor(16) as pool:
        shares = pool.map(lambda first: asyncio.run(run_concurrently(service, range(first, STREAMS, 16))), range(16))
        assert sum(shares, Counter()) == EXPECTED
    assert asyncio.run(looping_numbers(reader)) == list(range(0, STREAMS, 20))
    assert service.stats().streams == STREAMS


async def test_memory_returns_to_its_baseline_however_streams_end(service):
    async def blocks_after(count):
        await end_in_every_way(service, count)
        gc.collect()
        return sys.getallocatedblocks()

    baseline = await blocks_after(1000)
    assert await blocks_after(5000) - baseline < 500
