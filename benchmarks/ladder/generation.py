"""One request's output, and the file that keeps outputs between runs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Generation:
    chunks: list[str] = field(default_factory=list)
    """The text as it was streamed; llama-server sends one token in each chunk."""
    finish_reason: str | None = None
    """The server's, or None if the guard cut the stream."""


class GenerationLog:
    """Generations by request, appended to a JSON Lines file so that an interrupted run can resume."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._path = path
        with path.open(encoding="utf-8") as lines:
            entries = [json.loads(line) for line in lines]
        self._generations = {_key(entry["request"]): Generation(**entry["generation"]) for entry in entries}

    def get(self, request: dict[str, Any]) -> Generation | None:
        return self._generations.get(_key(request))

    def add(self, request: dict[str, Any], generation: Generation) -> None:
        self._generations[_key(request)] = generation
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps({"request": request, "generation": asdict(generation)}), file=file)


def _key(request: dict[str, Any]) -> str:
    return json.dumps(request, sort_keys=True)
