"""Find duplicate calls within one response, before any of them runs.

There are no results to judge by, so only calls count. Two counters follow the calls that were made before: how long
they have kept one period, and how long they have gone on in any order. A new call resets both.
"""

import math
from collections import Counter
from dataclasses import dataclass

from antiloop._detection.loop import SAMPLE_LIMIT, Loop
from antiloop._detection.policy import Policy, checked_policy
from antiloop._detection.prompt_text import PromptSource
from antiloop._detection.steps.amounts import AskedAmounts
from antiloop._detection.steps.calls import Role, ToolCall, as_text, check_tool
from antiloop._detection.steps.detector import FACTORS

# How many copies of one call make a flood, at the balanced sensitivity. A duplicate that changes something costs most.
_FEWEST_COPIES = 4
_COPIES = {Role.SEND: 4, Role.HANDOFF: 4, Role.INPUT: 16, Role.REPEAT: 24, Role.PAUSE: 24}
_OTHER_COPIES = 6
# A batch of this many different calls is a flood as soon as its third copy is complete.
_BATCH = 4
_BATCH_COPIES = 3
_CALLS_IN_A_SAMPLE = 8
_REMEMBERED = 1024
"""Once there are this many calls, a new one makes the earlier ones be forgotten."""


@dataclass(slots=True)
class _Seen:
    tool: str
    text: str
    copies_needed: int
    last: int = 0
    """Where the call last came, among the calls that count."""
    times: int = 0


class CallFlood:
    """Takes the complete tool calls of one response, in order. Positions in the `Loop` count calls."""

    def __init__(self, policy: Policy | None = None, *, prompt: PromptSource = None) -> None:
        self._policy = checked_policy(policy)
        self._asked = AskedAmounts(prompt)
        self._added = 0
        self._seen: dict[int, _Seen] = {}
        self._counted: list[tuple[int, _Seen]] = []
        """Each call with its position in the response. Repeats of exempt tools are left out."""
        self._period = 0
        self._in_period = 0
        self._repeated: set[int] = set()
        self._in_any_order = 0
        self._quiet_until = 0
        self._loop: Loop | None = None

    def add(self, tool: str, args: object) -> Loop | None:
        """Take the next call. `args` is a dict or JSON text, valid or not. Returns the same `Loop` once found."""
        check_tool(tool)
        if self._loop:
            return self._loop
        if len(self._counted) >= _REMEMBERED and not self._in_any_order:
            self._seen, self._counted = {}, []
        self._added += 1
        key, call = self._read(tool, args)
        if call.times and tool in self._policy.exempt_tools:
            return None
        position = len(self._counted)
        self._counted.append((self._added - 1, call))
        distance, call.last = position - call.last, position
        call.times += 1
        if call.times == 1:
            self._period = self._in_period = self._in_any_order = self._quiet_until = 0
            self._repeated = set()
            return None
        self._in_period = self._in_period + 1 if distance == self._period else 1
        self._period = distance
        self._repeated.add(key)
        self._in_any_order += 1

        is_batch = distance >= _BATCH and call.copies_needed <= self._bar(_OTHER_COPIES)
        rounds = max(_BATCH_COPIES, self._bar(_BATCH_COPIES)) if is_batch else call.copies_needed
        if self._in_period >= (rounds - 1) * distance:
            self._judge(self._in_period + distance, distance)
        elif self._in_any_order >= 2 * call.copies_needed * len(self._repeated):
            self._judge(self._in_any_order, len(self._repeated))
        return self._loop

    def _bar(self, copies: int) -> int:
        return math.ceil(copies * FACTORS[self._policy.sensitivity])

    def _read(self, tool: str, args: object) -> tuple[int, _Seen]:
        try:
            call = ToolCall(tool, args, self._policy)
            role = call.role()
            key = hash((tool, as_text(call.without_captions(role))))
        except Exception:  # A value's own methods may raise anything. What cannot be compared is a new call.
            return 0, _Seen(tool, tool, _OTHER_COPIES)
        if key not in self._seen:
            copies = _FEWEST_COPIES if call.keyed else _COPIES.get(role, _OTHER_COPIES)
            text = f"{tool}({call.text[:SAMPLE_LIMIT]})"
            self._seen[key] = _Seen(tool, text, max(_FEWEST_COPIES, self._bar(copies)))
        return key, self._seen[key]

    def _judge(self, length: int, period: int) -> None:
        """Report the last `length` calls, unless the prompt asks for them."""
        if len(self._counted) < self._quiet_until:
            return
        calls = list({id(call): call for _, call in self._counted[-length:]}.values())
        amount = self._asked.for_calls(" ".join(sorted(call.text for call in calls)))
        by_tool: Counter[str] = Counter()
        for call in calls:
            by_tool[call.tool] += call.times
        # In a jumble one call may be rare, and must not keep the count down for ever.
        rounds = max(min(call.times for call in calls), length // (2 * period))
        # The calls are looked at again only when the amount can have run out, which keeps the cost low.
        left = max((amount.rounds - rounds) * len(calls), amount.things - max(by_tool.values()))
        if left >= 0:
            self._quiet_until = len(self._counted) + max(left + 1, len(calls) // 2)
            return
        width = SAMPLE_LIMIT // min(len(calls), _CALLS_IN_A_SAMPLE) - 1
        self._loop = Loop(
            kind="duplicate_calls",
            onset=self._counted[-length][0],
            detected_at=self._added,
            period=period,
            repeats=length // period,
            sample="\n".join(call.text[:width] for call in calls[:_CALLS_IN_A_SAMPLE]),
            reason=f"{length} calls in one response, of which {len(calls)} different",
        )
