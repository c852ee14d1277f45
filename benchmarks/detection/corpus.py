"""Reading a labelled corpus."""

import json
import lzma
import re
from dataclasses import dataclass, field
from pathlib import Path

TOKEN = re.compile(r" ?[A-Za-z]{1,8}| ?[^\W\d_]{1,2}|\d{1,3}| ?[^\w\s]{1,3}|\s{1,8}|.", re.DOTALL)
"""The chunks on which the peers' cuts were recorded."""


@dataclass(frozen=True)
class Row:
    id: str
    label: str
    """`loop`, `repetitive` (healthy although it repeats) or `ordinary`."""
    group: str
    """Rows of one group stay on one side of every cross-validation split."""
    text: str
    onset: int
    peers: dict[str, int | None] = field(default_factory=dict)
    """Where each other detector cut this row."""


def load(path: Path) -> list[Row]:
    """The scored rows of a JSON Lines file, which may be xz-compressed, grouped by prompt."""
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as lines:
        return [
            Row(
                row["id"],
                row["label"],
                row.get("prompt", row["id"]),
                row["text"],
                row.get("onset") or 0,
                row.get("peers", {}),
            )
            for row in map(json.loads, lines)
            if row["label"] != "unsure"
        ]
