"""Milliseconds from detection until the server sees the disconnect: python -m benchmarks.disconnect

The cycle collector is off, the error is still held, and the server sends a token every millisecond.
"""

import asyncio
import gc
import logging
import statistics
import time
from collections import defaultdict

from rich.console import Console
from rich.progress import track

from antiloop import DetectorService, RepetitionError
from tests.support.cuts import ASYNC_CUTS, SYNC_CUTS
from tests.support.samples import LOOPING, MODELS
from tests.support.server import Server

RUNS = 3


async def delay_of(cut, model, server):
    server.script(LOOPING)
    try:
        await cut(model, DetectorService())
    except RepetitionError as held:
        request = server.requests[0]
        if not await request.cut():
            return float("inf")
        detected = held.event.timestamp.timestamp() - time.time() + time.monotonic()
        return (request.disconnected_at - detected) * 1000
    raise AssertionError("nothing was cut")


async def main():
    logging.getLogger("antiloop").setLevel(logging.ERROR)
    in_thread = [(way, lambda *args, cut=cut: asyncio.to_thread(cut, *args)) for way, cut in SYNC_CUTS.items()]
    jobs = [(provider, way, cut) for provider in MODELS for way, cut in [*ASYNC_CUTS.items(), *in_thread]]
    delays = defaultdict(lambda: defaultdict(list))
    gc.disable()
    with Server() as server:
        for provider, way, cut in track(jobs, "Cutting", console=Console(stderr=True), transient=True):
            model = MODELS[provider](server.url)
            delays[way.split()[0]][provider] += [await delay_of(cut, model, server) for _ in range(RUNS)]
    print("| median, worst | " + " | ".join(MODELS) + " |\n|---|" + "--:|" * len(MODELS))
    for interface, by_provider in delays.items():
        cells = (f"{statistics.median(times):.1f}, {max(times):.1f}" for times in by_provider.values())
        print(f"| {interface} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    asyncio.run(main())
