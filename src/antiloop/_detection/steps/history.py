"""The little that is remembered of an agent's recent steps."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from antiloop._detection.loop import SAMPLE_LIMIT
from antiloop._detection.policy import Policy
from antiloop._detection.steps.calls import (
    LIMITS,
    PAGES,
    RANGES,
    Role,
    ToolCall,
    as_text,
    check_tool,
    without_layout,
    without_tuning,
)
from antiloop._detection.steps.results import Outcome, outcome_of, result_text, without_bookkeeping
from antiloop._detection.steps.wording import Words, is_courtesy, is_prose, names_in, words_of

MEMORY = 256
"""How many steps back anything is compared."""
NEAR = 32
"""How many steps back calls are compared that are not equal."""

_LONGEST_ACKNOWLEDGEMENT = 80
_WORDS_IN_AN_ACKNOWLEDGEMENT = 6
_WORDS_IN_A_REMARK = 5
_MOST_ARGUMENTS = 32
_MOST_WORDS = 400
_MOST_LINES = 400


@dataclass(frozen=True, slots=True, kw_only=True)
class Observation:
    """One step: a call together with its result. The integers are hashes."""

    tool: str
    role: Role
    outcome: Outcome
    call: int
    loose_call: int
    """The call without captions, layout and the arguments that only tune it."""
    subject: int
    """The arguments that are a single word or number, and so cannot be reworded."""
    file: int
    """The arguments that name a file, or 0."""
    literal_result: int
    answer: int
    """The result without its bookkeeping."""
    lines: frozenset[int]
    """The lines of a result that may be one part of a larger text. Empty for other steps."""
    arguments: tuple[Words, ...]
    """The words of each argument, its name first."""
    message: Words
    """The words of a message in a chat, or of a message and its reply. Empty for other steps."""
    names: Words
    """What that message mentions by name."""
    words: Words
    """The words of all the arguments."""
    has_prose: bool
    acknowledged: bool
    """Whether the result says only that the call was carried out, and so hides its effect."""
    delivered: bool
    """Whether the call hands something over that has the same effect, or a worse one, the second time."""
    courtesy: bool
    keyed: bool
    exempt: bool
    call_text: str
    result_text: str


def read_step(tool: str, args: object, result: object, policy: Policy) -> Observation | None:
    """None if the values cannot be compared, which counts as progress."""
    check_tool(tool)
    try:
        call, text = ToolCall(tool, args, policy), result_text(result)
        return _observation(call, text, exempt=tool in policy.exempt_tools)
    except Exception:  # A value's own methods may raise anything.
        return None


def _observation(call: ToolCall, result: str, *, exempt: bool) -> Observation:
    role, outcome, prose = call.role(), outcome_of(result, call.text), call.prose_names()
    if not call.args and outcome is Outcome.EMPTY:
        outcome = Outcome.QUIET  # Without a question there is nothing to find, only something to wait for.
    acts = role in (Role.WRITE, Role.THINK, Role.OTHER)
    delivered = call.keyed or role in (Role.SEND, Role.HANDOFF) or (acts and bool(prose))
    acknowledged = _is_acknowledgement(result, outcome, role)
    unechoed = result
    quotes_the_call = outcome in (Outcome.ABSENT, Outcome.REJECTED) or outcome.found_nothing
    for value in [*call.ignored, *(call.args.values() if quotes_the_call else ())]:
        if isinstance(value, str) and len(value) > 3:
            unechoed = unechoed.replace(value, "")
    # A tool that deletes, or that takes no arguments, names a different item each time.
    creates = role.writes and bool(call.args) and not any(word in call.tool for word in ("delete", "remove"))
    receipt = creates or (delivered and role not in (Role.READ, Role.POLL) and (call.keyed or outcome is Outcome.DONE))
    draws = role is Role.REPEAT or (role.writes and not receipt)
    answer = hash(without_bookkeeping(unechoed, outcome, receipt=receipt, draws=draws))

    is_short = len(result) <= _LONGEST_ACKNOWLEDGEMENT and not outcome.failed and not outcome.found_nothing
    essential = _essential_arguments(call, role, outcome, terse=acknowledged or is_short)
    # The order of words matters in what is written or run, but hardly in a search.
    in_any_order = role is Role.READ
    loose = {name: without_layout(value, in_any_order=in_any_order) for name, value in essential.items()}
    polite = [name for name, value in call.args.items() if is_courtesy(value)]
    courtesy = bool(polite or not call.args) and is_courtesy(result)
    if courtesy:
        loose, answer = {name: value for name, value in loose.items() if name not in polite}, 0
    elif call.only_prints():
        loose, answer = {}, 0
    elif role is Role.THINK and acknowledged:
        answer = 0
    texts = {name: words_of(as_text(value)) for name, value in sorted(essential.items())}
    arguments = [(name[:SAMPLE_LIMIT], *_bounded(words)) for name, words in texts.items()]
    if len(arguments) > _MOST_ARGUMENTS:
        arguments[_MOST_ARGUMENTS:] = [(str(hash(tuple(arguments))),)]
    message = _message(call, role, prose, result)
    return Observation(
        tool=call.tool,
        role=role,
        outcome=outcome,
        call=call.identity,
        loose_call=hash((call.tool, as_text(loose))),
        subject=hash(tuple((name, words) for name, words in texts.items() if len(words) < 2)),
        file=hash(as_text(files)) if (files := call.files()) else 0,
        literal_result=hash(result),
        answer=answer,
        lines=_line_hashes(result) if essential != call.args and role in (Role.READ, Role.COMMAND) else frozenset(),
        arguments=tuple(arguments),
        message=words_of(message),
        names=names_in(message),
        words=tuple(word for argument in arguments for word in argument),
        has_prose=not prose.isdisjoint(essential) or (not call.args and is_prose(result)),
        acknowledged=acknowledged,
        delivered=delivered,
        courtesy=courtesy,
        keyed=call.keyed,
        exempt=exempt,
        call_text=f"{call.tool}({call.text[:SAMPLE_LIMIT]})",
        result_text=result[:SAMPLE_LIMIT],
    )


def _message(call: ToolCall, role: Role, prose: set[str], result: str) -> str:
    """What was said, if the step can be a turn in a conversation."""
    if call.keyed or role in (Role.PAUSE, Role.REPEAT, Role.POLL):
        return ""
    if not call.args:
        return result
    # Commands in a game are short sentences too, and use the same few words and numbers in ever new ways.
    said = [word for name in prose for word in words_of(as_text(call.args[name]))]
    is_talk = len(said) >= _WORDS_IN_A_REMARK and all(map(str.isalpha, said))
    if is_talk and role in (Role.SEND, Role.HANDOFF, Role.OTHER) and is_prose(result):
        return "\n".join([*(as_text(call.args[name]) for name in sorted(call.args)), result])
    return ""


def _line_hashes(result: str) -> frozenset[int]:
    lines = result.split("\n", _MOST_LINES)
    return frozenset(map(hash, lines)) if len(lines) > 2 else frozenset()


def _bounded(words: Words) -> Words:
    return words if len(words) <= _MOST_WORDS else (*words[:_MOST_WORDS], str(hash(words)))


def _is_acknowledgement(result: str, outcome: Outcome, role: Role) -> bool:
    if outcome.failed or role in (Role.READ, Role.POLL):
        return False
    if role is Role.THINK:
        return len(result) <= SAMPLE_LIMIT
    if role is Role.COMMAND or outcome is Outcome.DONE:
        return outcome is Outcome.DONE
    if outcome.found_nothing:
        return False
    if len(result) > _LONGEST_ACKNOWLEDGEMENT:
        return False
    # From a tool of unknown purpose, a sentence or a number is an answer.
    words = words_of(result)
    return role is not Role.OTHER or (len(words) <= _WORDS_IN_AN_ACKNOWLEDGEMENT and all(map(str.isalpha, words)))


def _essential_arguments(call: ToolCall, role: Role, outcome: Outcome, *, terse: bool) -> dict[str, object]:
    """The arguments without those whose change, given this result, is no new attempt."""
    args = call.without_captions(role, failed=outcome.failed)
    if call.keyed:
        return args
    if role.writes and not outcome.failed:
        # Every write is answered alike, so nearly any argument may be what tells two of them apart.
        return without_tuning(args, [])
    if terse and role is not Role.READ:
        return without_tuning(args, [LIMITS])  # It may have acted on that page or offset.
    if outcome is Outcome.NO_MATCH:
        return without_tuning(args, [LIMITS, RANGES])  # Searching page after page is work.
    return without_tuning(args, [LIMITS, RANGES, PAGES])


class History(Protocol):
    """An agent's steps by age: 0 is the newest."""

    def __len__(self) -> int:
        """How many steps there have been, remembered or not."""

    def at(self, age: int) -> Observation | None:
        """None if the step is too old or cannot be read."""

    def call_at(self, age: int) -> int | None:
        """The same as `at(age).call`, at less cost."""

    def times_made(self, call: int, enough: int) -> int:
        """How often this call has been made. Counting may stop at `enough`."""


class LiveHistory:
    """Steps that arrive one by one. It keeps no value of the caller's."""

    def __init__(self) -> None:
        self._newest_first: deque[Observation | None] = deque()
        self._length = 0
        self._remembered: Counter[int] = Counter()
        self._made: Counter[int] = Counter()

    def add(self, step: Observation | None) -> None:
        self._length += 1
        self._newest_first.appendleft(step)
        if step:
            self._remembered[step.call] += 1
            self._made[step.call] += 1
        if len(self._newest_first) > MEMORY and (old := self._newest_first.pop()):
            self._remembered[old.call] -= 1
            if not self._remembered[old.call]:
                del self._remembered[old.call], self._made[old.call]

    def __len__(self) -> int:
        return self._length

    def at(self, age: int) -> Observation | None:
        return self._newest_first[age] if age < len(self._newest_first) else None

    def call_at(self, age: int) -> int | None:
        return step.call if (step := self.at(age)) else None

    def times_made(self, call: int, enough: int) -> int:
        return self._made[call]


class StoredHistory:
    """A list of (tool, args, result), of which only the steps that are asked for are read."""

    def __init__(self, steps: Sequence[tuple[str, object, object]], policy: Policy) -> None:
        self._steps = steps
        self._policy = policy
        self._read: dict[int, Observation | None] = {}
        self._calls: dict[int, int | None] = {}

    def __len__(self) -> int:
        return len(self._steps)

    def at(self, age: int) -> Observation | None:
        if age >= min(MEMORY, len(self._steps)):
            return None
        if age not in self._read:
            self._read[age] = read_step(*self._steps[-1 - age], self._policy)
        return self._read[age]

    def call_at(self, age: int) -> int | None:
        if age >= len(self._steps):
            return None
        if age not in self._calls:
            tool, args, _ = self._steps[-1 - age]
            try:
                self._calls[age] = ToolCall(tool, args, self._policy).identity
            except Exception:  # A value's own methods may raise anything.
                self._calls[age] = None
        return self._calls[age]

    def times_made(self, call: int, enough: int) -> int:
        made, last = 0, 0
        for age in range(len(self._steps)):
            # A live history forgets a call after such a gap, and both must count alike.
            if made >= enough or age - last > MEMORY:
                break
            if self.call_at(age) == call:
                made, last = made + 1, age
        return made
