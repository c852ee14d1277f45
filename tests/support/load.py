"""Many streams on one service, for the load tests and the load benchmark."""

import asyncio
import contextlib
from collections import Counter

from antiloop import RepetitionError, guard
from tests.support.samples import UNIT

LOOP_CHUNKS = [UNIT * 4] * 200


def healthy_chunks(number):
    return [f"Stream {number}", " says", f" {number * 7919 % 1009}", " and", " ends."]


async def paced(chunks, error=None):
    for chunk in chunks:
        await asyncio.sleep(0)
        yield chunk
    if error:
        raise error()


async def run_concurrently(service, numbers):
    """Every twentieth stream loops. Counts those that were cut, and the healthy ones that arrived whole."""

    async def one(number):
        chunks = healthy_chunks(number) if number % 20 else LOOP_CHUNKS
        try:
            received = [chunk async for chunk in guard(paced(chunks), service=service, metadata={"number": number})]
        except RepetitionError:
            return "cut"
        return "whole" if received == chunks else "damaged"

    return Counter(await asyncio.gather(*map(one, numbers)))


async def end_in_every_way(service, count):
    """Streams that finish, are cut, fail, are cancelled and are abandoned, in equal numbers."""

    async def read(chunks, error=None):
        with contextlib.suppress(RepetitionError, KeyError):
            async for _ in guard(paced(chunks, error), service=service):
                pass

    async def cancelled():
        task = asyncio.create_task(read(LOOP_CHUNKS))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    async def abandoned():
        await anext(guard(paced(LOOP_CHUNKS), service=service))

    for number in range(count // 5):
        healthy = healthy_chunks(number)
        await asyncio.gather(read(healthy), read([UNIT * 100]), read(healthy, KeyError), cancelled(), abandoned())
    while len(asyncio.all_tasks()) > 1 or service.active:
        await asyncio.sleep(0.001)
