import argparse
import asyncio
from collections import defaultdict

from rich.console import Console
from rich.progress import track

from benchmarks import overhead
from benchmarks.overhead import in_memory, over_loopback
from benchmarks.overhead.timing import LENGTHS, compare, floor, prose

REFERENCE_FLOOR = 30


async def measure(cases, chunks, rounds, only, results):
    chosen = [case for case in cases if only in case[0]]
    for name, plain, guarded, streams in track(
        chosen, f"{chunks} chunks", console=Console(stderr=True), transient=True, auto_refresh=False
    ):
        results[name].append(await compare(plain, guarded, chunks * streams, rounds))


def show(title, results, cell):
    print(f"\n| {title} | " + " | ".join(f"{count} chunks" for count in LENGTHS.values()) + " |\n|---|--:|--:|")
    for name, costs in results.items():
        print(f"| {name} | " + " | ".join(map(cell, costs)) + " |")


async def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=overhead.__doc__)
    parser.add_argument(
        "--rounds", type=int, default=21, help="pairs of runs on long streams; ten times it on short ones"
    )
    parser.add_argument("--only", default="", help="time only the interfaces whose name has this in it")
    args = parser.parse_args()
    memory, loopback, unstreamed, floors = defaultdict(list), defaultdict(list), defaultdict(list), []
    for length, count in LENGTHS.items():
        pieces, rounds = prose(count), args.rounds * (10 if length == "short" else 1)
        floors.append(floor())
        await measure(in_memory.cases(pieces), count, rounds * 3, args.only, memory)
        with over_loopback.serving("".join(pieces)) as url:
            await measure(over_loopback.cases(url), count, rounds, args.only, loopback)
            await measure(over_loopback.unstreamed_cases(url), count, rounds, args.only, unstreamed)
    with over_loopback.serving("".join(prose(LENGTHS["short"]))) as url:
        plain, guarded = await over_loopback.first_token_seconds(url, args.rounds * 10)

    scale = REFERENCE_FLOOR / min(floors)
    print(f"Floor: {min(floors):.0f} ns. The first table is scaled to a floor of {REFERENCE_FLOOR} ns.")
    show("added a chunk", memory, lambda cost: f"{cost.added * scale / 1000:.2f} µs")
    show("added to ChatOpenAI", loopback, lambda cost: f"{cost.added / cost.plain:+.1%} of {cost.plain / 1000:.0f} µs")
    show("CPU of a guarded ainvoke", unstreamed, lambda cost: f"{1 + cost.added / cost.plain:.2f} times")
    print(f"\nFirst token: {guarded * 1000:.1f} ms under with_loop_retry, and {plain * 1000:.1f} ms unguarded.")


if __name__ == "__main__":
    asyncio.run(main())
