"""The attempts after a loop."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from antiloop._sampling.advance import INSTRUCTION
from antiloop._sampling.default_steps import DEFAULT_STEPS
from antiloop._sampling.settings import Step

_END = "<END>"


class Ladder(BaseModel):
    """What to change for each retry. `Ladder()` makes three attempts in all."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    steps: tuple[Step, ...] = DEFAULT_STEPS
    """One step for each retry, each applied on top of the one before."""
    start: Step | None = None
    """Settings for the first attempt. Unlike a retry, it may lower the temperature."""

    max_retries: int | None = Field(default=None, ge=0, le=100, strict=True)
    """Use only this many steps, or repeat the last one up to this many."""

    @property
    def retries(self) -> tuple[Step, ...]:
        """The step of every retry, in order."""
        if self.max_retries is None:
            return self.steps
        last = self.steps[-1].model_copy(update={"model": None}) if self.steps else Step()
        return (*self.steps, *[last] * self.max_retries)[: self.max_retries]

    @property
    def models(self) -> list[Any]:
        """The models that steps switch to."""
        return [step.model for step in (self.start, *self.retries) if step and step.model is not None]

    @classmethod
    def for_model_size(cls, billions: float) -> Self:
        """The default ladder, starting from settings that suit a model with this many billion parameters."""
        if not billions > 0:
            raise ValueError(f"billions must be above 0, not {billions!r}")
        if billions < 2:
            return cls(start=_brief(1000, temperature=0.25, repeat_penalty=1.5, stop=(_END,)))
        if billions <= 3:
            return cls(start=_brief(2000, temperature=0.15, stop=(_END,)))
        if billions <= 10:
            return cls(start=_brief(4000, temperature=0.05))
        return cls()


def _brief(
    max_tokens: int, *, temperature: float, repeat_penalty: float | None = None, stop: tuple[str, ...] = ()
) -> Step:
    lines = [f"Write at most {max_tokens // 2} words.", INSTRUCTION, *(f"Then write {marker}" for marker in stop)]
    return Step(
        temperature=temperature,
        repeat_penalty=repeat_penalty,
        max_tokens=max_tokens,
        stop=stop,
        instruction="\n".join(lines),
    )
