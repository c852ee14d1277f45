"""Oversized healthy streams, for the bad-input tests and the benchmark of limits."""

import random


def varied_text(size):
    return random.Random(0).randbytes(size // 2).hex(" ", 3)[:size]


def tool_calls(count):
    for index in range(count):
        call = {"index": index, "id": str(index), "function": {"name": "move", "arguments": f'{{"n": {index}}}'}}
        yield {"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]}
