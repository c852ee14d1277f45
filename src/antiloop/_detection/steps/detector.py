"""Decide whether an agent is stuck, step by step or from its history, and describe the loop."""

from collections import Counter
from collections.abc import Sequence

from antiloop._detection.loop import SAMPLE_LIMIT, Loop
from antiloop._detection.policy import Policy, checked_policy
from antiloop._detection.prompt_text import PromptSource
from antiloop._detection.steps.amounts import AskedAmounts
from antiloop._detection.steps.calls import Role
from antiloop._detection.steps.history import MEMORY, History, LiveHistory, Observation, StoredHistory, read_step
from antiloop._detection.steps.patterns import Pattern, PatternSearch

FACTORS = {"strict": 0.65, "balanced": 1.0, "lenient": 1.5}
"""How each sensitivity stretches the amount of repetition that makes a loop."""

_STEPS_IN_A_SAMPLE = 8
_OF_EQUAL_CALLS = ("repeated_call", "repeated_failure", "call_cycle")


class StepDetector:
    """Watches one agent's tool calls. `observe` returns None, or the same `Loop` from the detection on.

    A loop is a run of steps, each a call together with its result, from which nothing new is learnt. `prompt` is
    the text that the model was given, or a function that returns it. Repetition that it asks for passes.
    """

    def __init__(self, policy: Policy | None = None, *, prompt: PromptSource = None) -> None:
        self._policy = checked_policy(policy)
        self._asked = AskedAmounts(prompt)
        self._history = LiveHistory()
        self._loop: Loop | None = None

    def observe(self, tool: str, args: object, result: object) -> Loop | None:
        """Take a finished call. `args` may be a dict or a JSON string, `result` text or content blocks, or anything.

        A message in a chat is `observe(speaker, {}, message)`.
        """
        if self._policy.steps and not self._loop:
            self._history.add(read_step(tool, args, result, self._policy))
            self._loop = _latest_loop(self._history, self._policy, self._asked)
        return self._loop


def find_step_loop(
    steps: Sequence[tuple[str, object, object]], policy: Policy | None = None, prompt: PromptSource = None
) -> tuple[Loop, str] | None:
    """The loop that the last of these (tool, args, result) is part of, and that step's tool.

    Only as many steps are read as it takes to decide, so the length of the history does not matter.
    """
    policy, asked = checked_policy(policy), AskedAmounts(prompt)
    loop = _latest_loop(StoredHistory(steps, policy), policy, asked) if policy.steps else None
    return (loop, steps[-1][0]) if loop else None


def _latest_loop(history: History, policy: Policy, asked: AskedAmounts) -> Loop | None:
    for pattern in PatternSearch(history, FACTORS[policy.sensitivity]).found():
        if not _was_asked_for(pattern, history, asked):
            return Loop(
                kind=pattern.kind,
                onset=len(history) - pattern.length,
                detected_at=len(history),
                period=pattern.period,
                repeats=pattern.repeats,
                sample=_sample_of(pattern.steps[:_STEPS_IN_A_SAMPLE]),
                reason=pattern.reason,
            )
    return None


def _was_asked_for(pattern: Pattern, history: History, asked: AskedAmounts) -> bool:
    amount = asked.for_calls(" ".join(sorted({step.call_text for step in pattern.steps})))
    # Asking for twenty invoices does not ask for twenty failures.
    fruitless = all(step.outcome.failed or step.outcome.found_nothing for step in pattern.steps)
    things = 0 if fruitless else amount.things
    if not amount.rounds and not things:
        return False
    counts = _counts(pattern, history, max(amount.rounds, things) + 1)
    by_tool: Counter[str] = Counter()
    for (tool, _), count in counts.items():
        by_tool[tool] += count
    return min(counts.values()) <= amount.rounds or max(by_tool.values()) <= things


def _counts(pattern: Pattern, history: History, enough: int) -> Counter[tuple[str, int]]:
    """How often each call of the loop was made since the agent last did something else."""

    def key(step: Observation) -> tuple[str, int]:
        if pattern.kind in _OF_EQUAL_CALLS:
            return step.tool, step.call
        return step.tool, step.loose_call if pattern.kind == "creeping_argument" else 0

    keys = set(map(key, pattern.steps))
    counts: Counter[tuple[str, int]] = Counter()
    for age in range(MEMORY):
        step = history.at(age)
        if step and key(step) in keys:
            counts[key(step)] += 1
        elif not step or (age >= pattern.length and step.role not in (Role.PAUSE, Role.THINK)):
            return counts
    # The run reaches back beyond the steps that are remembered. Only equal calls can be counted there.
    for step in pattern.steps:
        counts[key(step)] = max(counts[key(step)], history.times_made(step.call, enough))
    return counts


def _sample_of(steps: Sequence[Observation]) -> str:
    """One line for each step, sharing the width of a sample."""
    width = SAMPLE_LIMIT // len(steps) - len(" -> \n")
    lines = []
    for step in steps:
        call = _shortened(step.call_text, max(2 * width // 3, width - len(step.result_text)))
        lines.append(f"{call} -> {_shortened(step.result_text, width - len(call))}")
    return "\n".join(lines)


def _shortened(text: str, width: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"
