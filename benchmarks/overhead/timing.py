"""Timing two variants of one call against each other on a noisy machine."""

import gc
import inspect
import statistics
import time
from dataclasses import dataclass
from pydoc_data.topics import topics

from tests.support.protocols import tokens

LENGTHS = {"short": 100, "long": 3000}


def prose(count):
    """Healthy text that nothing here was tuned to: Python's own reference manual."""
    return tokens(" ".join(topics["execmodel"].split() + topics["compound"].split()))[:count]


@dataclass
class Cost:
    plain: float
    """Nanoseconds a chunk."""
    added: float


async def compare(plain, guarded, chunks, rounds):
    """Medians over pairs of runs that take turns going first, so that drift hits both alike."""

    async def once(call):
        started = time.process_time_ns()
        if inspect.isawaitable(result := call()):
            await result
        return (time.process_time_ns() - started) / chunks

    await once(plain), await once(guarded)
    gc.collect()
    gc.freeze()
    pairs = []
    for number in range(rounds):
        if number % 2:
            pairs.append((await once(plain), await once(guarded)))
        else:
            pairs.append((await once(guarded), await once(plain))[::-1])
    return Cost(statistics.median(pair[0] for pair in pairs), statistics.median(pair[1] - pair[0] for pair in pairs))


def floor():
    """Nanoseconds that this machine needs to call a method that keeps a chunk: the unit for comparing machines."""

    class Keeper:
        def __init__(self):
            self.chunks = []

        def feed(self, text):
            self.chunks.append(text)

    def once(chunks):
        feed, started = Keeper().feed, time.process_time_ns()
        for chunk in chunks:
            feed(chunk)
        return (time.process_time_ns() - started) / len(chunks)

    chunks = prose(LENGTHS["long"])
    return statistics.median(once(chunks) for _ in range(301))
