"""What counts as a loop, and where to look for one."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Channel = Literal["text", "reasoning", "tool_args"]
Sensitivity = Literal["lenient", "balanced", "strict"]


class Policy(BaseModel):
    """Frozen detection settings."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    sensitivity: Sensitivity = "balanced"
    channels: frozenset[Channel] = Field(default=frozenset({"text", "reasoning", "tool_args"}), min_length=1)
    exempt_tools: frozenset[str] = frozenset()
    max_chars: int | None = Field(default=None, gt=0)
    rules: tuple[Any, ...] = ()
