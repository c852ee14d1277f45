"""The ladder: what each retry changes, and how a step is applied to the sampling in use."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from antiloop._core.providers import DIALECTS
from antiloop._core.sampling import Sampling, Step

INSTRUCTION = "Do not repeat yourself. Say each thing once, and stop when the answer is complete."

# docs/benchmarks.md has the experiment behind these.
DEFAULT_STEPS = (
    # A plain resample, because the repetition may have been right.
    Step(temperature=0.8),
    # These penalties are bounded, while a frequency penalty would keep growing on long code and JSON.
    Step(temperature=0.8, presence_penalty=0.4, repeat_penalty=1.05),
    Step(temperature=1.0, presence_penalty=1.2, repeat_penalty=1.1),
    Step(temperature=1.0, presence_penalty=2.0, repeat_penalty=1.15),
    Step(temperature=1.2, presence_penalty=2.0, repeat_penalty=1.3),
)

_END = "<END>"
# No common server defaults to a higher temperature, so going to this one never lowers an unknown one.
_SERVER_DEFAULTS = {"temperature": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "repeat_penalty": 1.0}
_PRESSURES = ("frequency_penalty", "presence_penalty", "repeat_penalty", "instruction", "model")


class Ladder(BaseModel):
    """What to change for each retry."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    steps: tuple[Step, ...] = DEFAULT_STEPS
    """One step for each retry, each applied on top of the one before."""
    start: Step | None = None
    """Settings for the first attempt. Unlike a retry, it may lower the temperature."""

    max_retries: int | None = Field(default=None, ge=0, le=100, strict=True)
    """Make at most this many retries, repeating the last step if there are fewer."""
    resume: Literal["auto", "prefix", "instruction", "never"] = "auto"
    """How to go on from the text before a loop. By default, by prefix where the server is known to continue one."""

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


def model_objects(ladder: Ladder) -> list[Any]:
    """The models that only a framework can switch to."""
    return [model for model in ladder.models if not isinstance(model, str)]


def begin(current: Sampling, step: Step) -> Sampling:
    """`current` with as much of `step` as its provider accepts."""
    return current.model_copy(update=_accepted(current, step))


def advance(current: Sampling, step: Step, *, attempt: int, may_repeat: bool = False) -> Sampling:
    """The sampling of attempt number `attempt`: never cooler than `current`, nor the same unless it `may_repeat`."""
    raised = _raised(current, step)
    if may_repeat or _differs(current, raised):
        return raised
    instruction = f"{INSTRUCTION} This is attempt {attempt}." if raised.instruction else INSTRUCTION
    earlier = (raised.instruction or "").partition(INSTRUCTION)[0].strip()
    return raised.model_copy(update={"instruction": f"{earlier}\n{instruction}".strip()})


def suggest(current: Sampling, *, attempt: int) -> Sampling:
    """What to try next when no ladder says: the first default step that would change something."""
    step = next((step for step in DEFAULT_STEPS if changes(current, step)), DEFAULT_STEPS[-1])
    return advance(current, step, attempt=attempt)


def changes(current: Sampling, step: Step) -> bool:
    return _differs(current, _raised(current, step))


def is_random(sampling: Sampling) -> bool:
    """Whether the same request would get another answer."""
    return bool(_in_effect(sampling, "temperature") > 0 and sampling.seed is None)


def is_plain_resample(before: Sampling, after: Sampling) -> bool:
    """Whether nothing in `after` presses the model away from repeating itself."""
    return all(_in_effect(before, setting) == _in_effect(after, setting) for setting in _PRESSURES)


def _accepted(current: Sampling, step: Step) -> dict[str, Any]:
    dialect = DIALECTS[current.provider]
    settings = () if current.locked else dialect.names
    changes = {setting: value for setting in settings if (value := getattr(step, setting)) not in (None, ())}
    if "temperature" in changes:
        changes["temperature"] = min(changes["temperature"], dialect.max_temperature)
    if "stop" in changes:
        added = [stop for stop in step.stop if stop.strip() or current.provider != "anthropic"]
        changes["stop"] = tuple(dict.fromkeys([*current.stop, *added]))[: dialect.max_stops]
    # Asking for an end marker that the server will not stop at would put the marker in the answer.
    refused = set(step.stop) - set(changes.get("stop", ()))
    lines = [line for line in (step.instruction or "").splitlines() if not any(stop in line for stop in refused)]
    if lines:
        changes["instruction"] = "\n".join(lines)
    return changes


def _raised(current: Sampling, step: Step) -> Sampling:
    changes = _accepted(current, step)
    for setting in changes.keys() & _SERVER_DEFAULTS.keys():
        changes[setting] = max(changes[setting], _in_effect(current, setting))
    return current.model_copy(update=changes)


def _in_effect(sampling: Sampling, setting: str) -> Any:
    value = getattr(sampling, setting)
    return _SERVER_DEFAULTS.get(setting) if value is None else value


def _differs(before: Sampling, after: Sampling) -> bool:
    return any(_in_effect(before, setting) != _in_effect(after, setting) for setting in Sampling.model_fields)
