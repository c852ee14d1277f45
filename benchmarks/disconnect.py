"""Milliseconds from detection until the server sees the disconnect: python -m benchmarks.disconnect

The cycle collector is off, any error is still held, and the server sends a token every millisecond.
"""

import asyncio
import gc
import logging
import statistics
import time
import warnings
from collections import defaultdict
from dataclasses import replace

import httpx2
from rich.console import Console
from rich.progress import track

from antiloop import DetectorService, RepetitionError
from antiloop.langchain import with_loop_retry
from benchmarks.overhead.timing import LENGTHS, prose
from tests.support.cuts import ASYNC_CUTS, SYNC_CUTS
from tests.support.http2 import Http2Server
from tests.support.resuming import INTERFACES, asking
from tests.support.samples import ALL_MODELS, LOOP, LOOPING, drain, loops_once
from tests.support.server import Server

RUNS = 3
HTTP2 = {"http1": False, "http2": True, "trust_env": False}
WAYS = [
    *ASYNC_CUTS.items(),
    *((way, lambda *args, cut=cut: asyncio.to_thread(cut, *args)) for way, cut in SYNC_CUTS.items()),
    ("resuming astream", lambda m, s: drain(with_loop_retry(m, service=s).astream("x"))),
    ("resuming stream", lambda m, s: asyncio.to_thread(lambda: list(with_loop_retry(m, service=s).stream("x")))),
]


async def delay_of(cut, model, server, service=None, reply=LOOPING):
    loops_once(server, reply)
    service = service or DetectorService()
    async with service.events() as events:
        (held,) = await asyncio.gather(cut(model, service), return_exceptions=True)
        if isinstance(held, Exception) and not isinstance(held, RepetitionError):
            raise held
        request = server.requests[0]
        if not await request.cut():
            return float("inf")
        detected = (await anext(events)).timestamp.timestamp() - time.time() + time.monotonic()
    return (request.disconnected_at - detected) * 1000


async def resuming_delays(interface, server):
    service, delays = DetectorService(), []
    async with asking(interface, server.url, service) as ask:
        for count in LENGTHS.values():
            reply = replace(LOOPING, text="".join(prose(count)) + LOOP)
            delays.append([await delay_of(lambda *_: ask("x"), None, server, service, reply) for _ in range(RUNS)])
    return delays


async def main():
    logging.getLogger("antiloop").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    delays = defaultdict(lambda: defaultdict(list))
    gc.disable()
    with Server() as server, Http2Server() as http2:
        targets = {provider: (build(server.url), server) for provider, build in ALL_MODELS.items()}
        clients = {"http_client": httpx2.Client(**HTTP2), "http_async_client": httpx2.AsyncClient(**HTTP2)}
        targets["chat, HTTP/2"] = ALL_MODELS["chat"](http2.url, **clients), http2
        jobs = [(provider, way, cut) for provider in targets for way, cut in WAYS]
        for provider, way, cut in track(jobs, "Cutting", console=Console(stderr=True), transient=True):
            delays[way.split()[0]][provider] += [await delay_of(cut, *targets[provider]) for _ in range(RUNS)]
        await targets["gemini"][0].client.aio.aclose()
        resuming = {interface: await resuming_delays(interface, server) for interface in INTERFACES}
    print("| median, worst | " + " | ".join(targets) + " |\n|---|" + "--:|" * len(targets))
    for interface, by_provider in delays.items():
        print(f"| {interface} | {cells(by_provider.values())} |")
    print("\n| resumed after | " + " | ".join(f"{count} tokens" for count in LENGTHS.values()) + " |\n|---|--:|--:|")
    for interface, by_length in resuming.items():
        print(f"| {interface} | {cells(by_length)} |")


def cells(columns):
    return " | ".join(f"{statistics.median(times):.1f}, {max(times):.1f}" for times in columns)


if __name__ == "__main__":
    asyncio.run(main())
