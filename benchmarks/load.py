"""Many streams on one service, and the memory left after them: python -m benchmarks.load"""

import asyncio
import gc
import logging
import time
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from antiloop import DetectorService
from tests.support.load import end_in_every_way, run_concurrently

STREAMS = 10_000
ENDINGS = 200_000


def concurrent(threads):
    service, events = DetectorService(), []
    service.subscribe(events.append)
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        shares = pool.map(lambda _: asyncio.run(run_concurrently(service, range(STREAMS))), range(threads))
        outcomes = sum(shares, Counter())
    seconds = time.perf_counter() - started
    print(f"{threads} x {STREAMS}: {dict(outcomes)}, {len(events)} events, {service.active} active, {seconds:.1f} s")


async def memory():
    service = DetectorService()
    service.subscribe(lambda event: None)
    tracemalloc.start()
    held = []
    for count in (1000, ENDINGS):
        await end_in_every_way(service, count)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0] / 1024)
    print(f"Held after 1,000 streams: {held[0]:.0f} KiB. After {ENDINGS:,} more: {held[1]:.0f} KiB. {service.stats()}")


if __name__ == "__main__":
    logging.getLogger("antiloop").setLevel(logging.ERROR)
    concurrent(1)
    concurrent(16)
    asyncio.run(memory())
