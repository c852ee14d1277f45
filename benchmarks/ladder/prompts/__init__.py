"""The benchmark's prompts: one set to choose a ladder on, another to report on."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

PROMPT_SETS = ("reported", "tuning")


@dataclass(frozen=True)
class Prompt:
    kind: str
    """`prose`, `code` or `json`."""
    text: str


def load_prompts(prompt_set: str, per_kind: int | None = None) -> list[Prompt]:
    """The set's prompts, or the first `per_kind` of each kind."""
    by_kind = tomllib.loads(Path(__file__).with_name(f"{prompt_set}.toml").read_text())
    return [Prompt(kind, text) for kind, texts in by_kind.items() for text in texts[:per_kind]]
