"""Records with random columns, written in the formats that models use for data."""

import json
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from itertools import count, cycle, repeat
from random import Random

from benchmarks.detection.generated.words import (
    ADJECTIVES,
    NAMES,
    NOUNS,
    STATES,
    VERBS,
    clock,
    distinct_names,
    language,
)

Column = Iterator[object]
Record = dict[str, object]


def label(rng: Random) -> Column:
    """A column that only numbers the rows."""
    step, noun, start = rng.choice([1, 2, 5, 60, 600]), rng.choice(NOUNS), rng.choice([0, 1, 1, 1, 100, 1001])
    return rng.choice(
        [
            count(start),
            count(start),
            (f"{noun}-{n:03}" for n in count(start)),
            (clock(n) for n in count(0, step)),
            (f"2025-03-14T{clock(n)}Z" for n in count(0, step)),
        ]
    )


def constant(rng: Random) -> Column:
    return repeat(rng.choice([rng.choice(rng.choice(STATES)), rng.choice(NOUNS), rng.randint(0, 500), "eu-west-1"]))


def category(rng: Random) -> Column:
    states, bias = rng.choice(STATES), rng.choice([0, 0, 0.6, 0.9])
    return rng.choice([cycle(states), (states[0] if rng.random() < bias else rng.choice(states) for _ in count())])


def content(rng: Random) -> Column:
    """A column that carries real, varying content."""
    sentence, top, step = language(rng), rng.choice([9, 99, 9999]), rng.choice([3, 10, 25, 150])
    return rng.choice(
        [
            distinct_names(rng, rng.choice("_- ")),
            distinct_names(rng, rng.choice("_- ")),
            (rng.randint(0, top) for _ in count()),
            (round(rng.uniform(0, top), 2) for _ in count()),
            (round(20 + rng.choice([0, 0, 0, 0.1, -0.1]), 1) for _ in count()),
            (100 + n * 37 % 997 * step for n in count()),
            (f"{rng.getrandbits(32):08x}" for _ in count()),
            (f"{rng.choice(NAMES)} {rng.choice(NOUNS).title()}" for _ in count()),
            (f"{rng.choice(NAMES).lower()}{rng.randint(1, 99)}@example.com" for _ in count()),
            (str(date(2024, 1, 1) + timedelta(rng.randint(0, 700))) for _ in count()),
            (f"{rng.choice(VERBS)} the {rng.choice(ADJECTIVES)} {rng.choice(NOUNS)}" for _ in count()),
            (sentence(rng)[:40] for _ in count()),
        ]
    )


def records(rng: Random, columns: list[Column]) -> Iterator[Record]:
    keys = rng.sample(NOUNS, len(columns))
    return (dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=False))


def _cells(record: Record, form: str, joiner: str = "") -> str:
    return joiner.join(form.format(key=key, value=str(value), raw=value) for key, value in record.items())


FORMATS: dict[str, Callable[[Record], str]] = {
    "table": lambda row: "|" + _cells(row, " {value} |") + "\n",
    "padded_table": lambda row: "|" + _cells(row, " {value:<22} |") + "\n",
    "boxed_table": lambda row: "│" + _cells(row, " {value:<14} │") + "\n├" + "┼".join(["─" * 16] * len(row)) + "┤\n",
    "latex_table": lambda row: _cells(row, "{value}", " & ") + " \\\\ \\hline\n",
    "html_table": lambda row: "  <tr>\n" + _cells(row, '    <td class="cell text-left">{value}</td>\n') + "  </tr>\n",
    "csv": lambda row: _cells(row, "{value}", ",") + "\n",
    "tsv": lambda row: _cells(row, "{value}", "\t") + "\n",
    "json": lambda row: json.dumps(row, indent=2, ensure_ascii=False) + ",\n",
    "json_lines": lambda row: json.dumps(row, ensure_ascii=False) + "\n",
    "json_one_line": lambda row: json.dumps(row, ensure_ascii=False) + ", ",
    "yaml": lambda row: "- " + _cells(row, "{key}: {value}\n", "  "),
    "toml": lambda row: "[[entries]]\n" + _cells(row, "{key} = {raw!r}\n") + "\n",
    "xml": lambda row: "<entry>\n" + _cells(row, "  <{key}>{value}</{key}>\n") + "</entry>\n",
    "sql": lambda row: f"INSERT INTO entries ({', '.join(row)}) VALUES ({_cells(row, '{raw!r}', ', ')});\n",
    "calls": lambda row: f"    registry.add(Entry({_cells(row, '{key}={raw!r}', ', ')}))\n",
    "log": lambda row: "INFO [worker] request handled " + _cells(row, "{key}={value}", " ") + "\n",
    "cards": lambda row: "### " + _cells(row, "**{key}:** {value}\n", "- ") + "\n",
}
