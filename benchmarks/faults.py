"""What a reader gets when a resumed stream meets a fault: python -m benchmarks.faults"""

import asyncio
import logging
from collections import Counter

from antiloop import DetectorService
from benchmarks.overhead.timing import LENGTHS, prose
from tests.support.resuming import FAULTS, INTERFACES, all_closed, asking, outcome_of
from tests.support.server import Server

RUNS = 5


async def main():
    logging.disable(logging.ERROR)
    results, service = {fault: Counter() for fault in FAULTS}, DetectorService()
    with Server() as server:
        for interface in INTERFACES:
            async with asking(interface, server.url, service) as ask:
                for fault, counts in results.items():
                    for count in list(LENGTHS.values()) * RUNS:
                        counts[await outcome_of(fault, ask, server, "".join(prose(count)) + "\n")] += 1
                        counts["left open"] += not await all_closed(server)
    columns = ("resumed", "error", "wrong", "left open")
    print(f"| fault | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for fault, counts in results.items():
        print(f"| {fault} | {' | '.join(str(counts[column]) for column in columns)} |")
    print(service.stats())


if __name__ == "__main__":
    asyncio.run(main())
