"""Applying a step to the sampling in use."""

from typing import Any

from antiloop._sampling.default_steps import DEFAULT_STEPS
from antiloop._sampling.providers import DIALECTS
from antiloop._sampling.settings import Sampling, Step

INSTRUCTION = "Do not repeat yourself. Say each thing once, and stop when the answer is complete."

# No common server defaults to a higher temperature, so going to this one never lowers an unknown one.
_SERVER_DEFAULTS = {"temperature": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "repeat_penalty": 1.0}


def begin(current: Sampling, step: Step) -> Sampling:
    """`current` with as much of `step` as its provider accepts."""
    return current.model_copy(update=_accepted(current, step))


def advance(current: Sampling, step: Step, *, attempt: int, switched: bool = False) -> Sampling:
    """The sampling for retry number `attempt`: never cooler than `current`, and never the same request."""
    raised = _raised(current, step)
    if switched or _differs(current, raised):
        return raised
    instruction = f"{INSTRUCTION} This is attempt {attempt}." if raised.instruction else INSTRUCTION
    earlier = (raised.instruction or "").partition(INSTRUCTION)[0].strip()
    return raised.model_copy(update={"instruction": f"{earlier}\n{instruction}".strip()})


def suggest(current: Sampling, *, attempt: int) -> Sampling:
    """What to try next when no ladder says: the first default step that would change something."""
    step = next((step for step in DEFAULT_STEPS if _differs(current, _raised(current, step))), DEFAULT_STEPS[-1])
    return advance(current, step, attempt=attempt)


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
