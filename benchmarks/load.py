"""Many streams on one service, and the memory left after them: python -m benchmarks.load"""

import asyncio
import gc
import logging
import time
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from antiloop import DetectorService
from benchmarks.overhead.over_loopback import serving
from benchmarks.overhead.timing import LENGTHS, prose
from tests.support.load import end_in_every_way, run_concurrently
from tests.support.protocols import Reply
from tests.support.resuming import INTERFACES, asking
from tests.support.samples import REST, UNIT, going_on

STREAMS = 10_000
SOCKETS = {LENGTHS["short"]: 1000, LENGTHS["long"]: 100}
"""For the tokens of each stream, how many streams run at once."""
ENDINGS = 50_000


def concurrent(threads):
    service, events = DetectorService(), []
    service.subscribe(events.append)
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        shares = pool.map(lambda _: asyncio.run(run_concurrently(service, range(STREAMS))), range(threads))
        outcomes = sum(shares, Counter())
    seconds = time.perf_counter() - started
    print(f"{threads} x {STREAMS}: {dict(outcomes)}, {len(events)} events, {service.active} active, {seconds:.1f} s")


async def resumed(interface, length, streams):
    """Real streams from a server in another process. One in twenty loops, and is resumed."""
    service, good = DetectorService(), "".join(prose(length)) + "\n"
    with serving(choose=partial(by_prompt, good)) as url:
        async with asking(interface, url, service) as ask:

            async def outcome(number):
                text = await ask("fine" if number % 20 else "stuck")
                return "whole" if text == good else "resumed" if text.startswith(good) and REST in text else "wrong"

            outcomes = Counter(await asyncio.gather(*map(outcome, range(streams))))
    print(f"{interface}, {streams} of {length} tokens at once: {dict(outcomes)}, {service.stats()}", flush=True)


def by_prompt(good, body):
    return going_on(body, restart=Reply(good + UNIT * 400 * (body["messages"][0]["content"] == "stuck")))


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
    for interface in INTERFACES:
        for length, streams in SOCKETS.items():
            asyncio.run(resumed(interface, length, streams))
    asyncio.run(memory())
