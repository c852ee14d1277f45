"""Give logged answers and steps to the detectors that would have watched them live.

An answer goes through a `Call`, so the prompt, the finish reason and duplicate calls count as they do live. A turn's
steps go through a `StepDetector`.

Traces need bookkeeping, because they hold the same thing many times and in any order: each chain around a model call
returns its answer again, and each later call has the earlier steps in its input. So what chains return is held back
until the scan ends, and counts only if no model call has accounted for it. Only hashes and results are kept for that.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from antiloop._cli.scan.files import BLOCK, PlainText, Problem
from antiloop._cli.scan.messages import AgentStep, Answer, Context, Output, TracedRun, Turn
from antiloop._cli.scan.records import Item, ToolRun
from antiloop._core.call import Call
from antiloop._core.scope import Origin, Scope
from antiloop._core.service import DetectorService
from antiloop._detection.detector import Detector
from antiloop._detection.loop import Loop
from antiloop._detection.policy import Policy
from antiloop._detection.steps import CallFlood, StepDetector
from antiloop._formats.base import arguments_text

_LEAD_IN = 60
_DETECTORS_KEPT = 64
_TOOL_TEXT_KEPT = 1000
_UNIQUE_ID_LENGTH = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Cut:
    """A loop, and where it is."""

    loop: Loop
    line: int
    path: str = ""
    channel: str = "text"
    tool: str | None = None
    length: int
    """Of the output, in the unit of the loop's positions: characters, calls or steps."""
    chars: int = 0
    saved: int = 0
    lead_in: str = ""
    """The text just before the repeating part."""
    ending: str | None = None
    has_prompt: bool = False


@dataclass(slots=True)
class Scanned:
    file: str
    outputs: int
    chars: int
    cuts: list[Cut]
    is_undecided: bool = False
    """Whether a guard cut the text before this sensitivity had reached a verdict."""


@dataclass(slots=True)
class _Trace:
    has_model_call: bool = False
    has_looping_call: bool = False
    has_turns: bool = False
    tool_runs: dict[object, tuple[str, str, AgentStep]] = field(default_factory=dict)
    """By id, each with its start and its file. They are the steps of a trace whose messages show none."""


@dataclass(slots=True)
class _Copy:
    """The result for something that a chain returned."""

    trace: str
    keys: list[list[int]]
    """For each output."""
    may_be_tool_result: bool
    scanned: Scanned


class Replay:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._origin = Origin([Scope(DetectorService(policy))])
        self._traces: dict[str, _Trace] = {}
        self._counted: set[int] = set()
        """The keys of the outputs that have been reported and may come again."""
        self._places: dict[int, int] = {}
        """Where each output or loop of a traced model call was first met."""
        self._copies: list[_Copy] = []
        self._held: dict[bool, set[int]] = {False: set(), True: set()}
        """The keys of `_copies`, by `may_be_tool_result`."""
        self._judged_steps: set[int] = set()
        self._detectors: dict[int, StepDetector] = {}
        """By the steps that each has seen, so that a history that has grown is not judged from its start again."""

    def scan(self, file: str, item: Item | PlainText) -> Scanned | Problem | None:
        if isinstance(item, Answer):
            return self._scan_answer(file, item) if item.outputs else None
        if isinstance(item, Turn):
            return self._scan_turn(file, item)
        if isinstance(item, ToolRun):
            self._keep_tool_run(file, item)
            return None
        return self._scan_text(file, item) if isinstance(item, PlainText) else item

    def finish(self) -> Iterator[Scanned]:
        """What had to wait for the rest of its trace."""
        for copy in self._copies:
            trace = self._traces[copy.trace]
            # A chain may have reworded a model's answer, but a loop that no model call shows must not go unreported.
            is_missed_loop = copy.scanned.cuts and not trace.has_looping_call and not copy.may_be_tool_result
            if (is_missed_loop or not trace.has_model_call) and any(map(self._counted.isdisjoint, copy.keys)):
                trace.has_looping_call |= trace.has_model_call
                self._counted.update(*copy.keys)
                yield copy.scanned
        for trace in self._traces.values():
            runs = sorted(trace.tool_runs.values(), key=lambda run: run[0])
            if runs and (cut := self._find_step_loop(Turn(Context(0), [step for _, _, step in runs]))):
                yield Scanned(runs[cut.loop.detected_at - 1][1], 0, 0, [cut])

    def _trace(self, name: str) -> _Trace:
        return self._traces.get(name) or self._traces.setdefault(name, _Trace())

    # Text

    def _scan_text(self, file: str, text: PlainText) -> Scanned | None:
        """Reads on after a cut, to count what the cut would have saved."""
        detector, loop = Detector(self._policy), None
        recent, fed, chars, lines, is_blank = "", 0, 0, 1, True
        for block in text.blocks:
            chars += len(block)
            is_blank = is_blank and not block.strip()
            if not loop:
                recent, fed, lines = recent[-BLOCK:] + block, chars, lines + block.count("\n")
                loop = detector.feed(block)
        if not (loop := loop or detector.finish()):
            return None if is_blank else Scanned(file, 1, chars, [])
        dropped = fed - len(recent)
        onset = max(0, loop.onset - dropped)
        line = lines - recent.count("\n", max(0, loop.detected_at - 1 - dropped))
        lead_in = recent[max(0, onset - _LEAD_IN) : onset]
        cut = Cut(loop=loop, line=line, length=chars, chars=chars, saved=chars - loop.detected_at, lead_in=lead_in)
        return Scanned(file, 1, chars, [cut])

    def _scan_answer(self, file: str, answer: Answer) -> Scanned | Problem | None:
        context = answer.context
        if context.standing == "doubtful":
            if not (cuts := self._judge(file, answer).cuts):
                return None
            advice = "but is not known to be a model's output; if it is one, name it with --field"
            return Problem(f"{cuts[0].path or 'this record'} repeats itself, {advice}", context.line)
        if context.trace is None:
            return self._scan_untraced(file, answer)
        trace = self._trace(context.trace)
        if context.standing == "copy":
            self._hold_copy(file, answer, context.trace)
            return None
        scanned = self._judge(file, answer)
        self._counted.update(*(_keys_of(output, answer) for output in answer.outputs))
        trace.has_model_call = True
        trace.has_looping_call |= bool(scanned.cuts)
        if context.run and context.run.id:
            self._drop_repeats(scanned, answer, context.run)
        return scanned

    def _scan_untraced(self, file: str, answer: Answer) -> Scanned:
        """Each snapshot of a conversation holds its earlier messages again."""
        if _unique_id(answer):
            keys = {key for output in answer.outputs for key in _keys_of(output, answer)}
            if keys <= self._counted:
                return Scanned(file, 0, 0, [])
            self._counted |= keys
        return self._judge(file, answer)

    def _drop_repeats(self, scanned: Scanned, answer: Answer, run: TracedRun) -> None:
        """Two tracers record one call as a model call within another, and exports that overlap list a run twice."""
        place = hash((scanned.file, answer.context.line, run.path))

        def is_first(*what: object) -> bool:
            in_run, below_run = hash((run.id, what)), hash((run.id, what, "child"))
            in_parent, below_parent = hash((run.parent, what)), hash((run.parent, what, "child"))
            self._places[below_parent] = place
            is_here = self._places.setdefault(in_run, place) == place
            return is_here and in_parent not in self._places and below_run not in self._places

        keys = [_keys_of(output, answer)[0] for output in answer.outputs]
        new = [output for output, key in zip(answer.outputs, keys, strict=True) if is_first(key)]
        scanned.outputs, scanned.chars = len(new), sum(len(output.text) for output in new)
        # Loops are compared by themselves, since only one of the two records may have the finish reason that shows one.
        last_keys = {str(output.channel): key for output, key in zip(answer.outputs, keys, strict=True)}
        scanned.cuts = [cut for cut in scanned.cuts if is_first(last_keys[cut.channel], "loop")]

    def _hold_copy(self, file: str, answer: Answer, trace: str) -> None:
        may_be_tool_result = answer.is_bare and bool(answer.context.run and answer.context.run.is_inner)
        held = self._held[may_be_tool_result]
        keys = [_keys_of(output, answer) for output in answer.outputs]
        are_new = [self._counted.isdisjoint(own) and held.isdisjoint(own) for own in keys]
        if any(are_new) and not _is_passed_through(answer):
            held.update(*keys)
            # Tool calls stay together, since they are judged together.
            pairs = zip(answer.outputs, are_new, strict=True)
            answer.outputs = [output for output, is_new in pairs if is_new or output.channel == "tool_args"]
            self._copies.append(_Copy(trace, keys, may_be_tool_result, self._judge(file, answer)))

    def _judge(self, file: str, answer: Answer) -> Scanned:
        outputs, context = answer.outputs, answer.context
        if len(outputs) == 1 and outputs[0].channel == "text" and not answer.ending:
            # For a lone text, a `Call` would do just this at several times the cost.
            detector = Detector(self._policy, prompt=context.prompt)
            loop = detector.feed(outputs[0].text) or (None if answer.was_cut else detector.finish())
            found, chars = [(0, loop)] if loop else [], len(outputs[0].text)
        else:
            found, chars = self._call(answer), sum(len(output.text) for output in outputs)
        cuts = [_cut(answer, index, loop, found) for index, loop in found] if found else []
        return Scanned(file, len(outputs), chars, cuts, answer.was_cut and not cuts)

    def _call(self, answer: Answer) -> list[tuple[int, Loop]]:
        """The loops, each with the index of its output."""
        call = Call(self._origin, answer.context.prompt)
        try:
            for index, output in enumerate(answer.outputs):
                if output.channel == "tool_args":
                    call.add_arguments(index, output.text, output.tool, index)
                else:
                    call.add(output.channel, output.text)
            if answer.ending:
                call.end(answer.ending)
            # A flood was cut after a whole call, which counts only once it is closed.
            elif not answer.was_cut or answer.only_flood:
                call.finish()
        finally:
            call.close()
        indexes: dict[object, int] = {
            index if output.channel == "tool_args" else output.channel: index
            for index, output in enumerate(answer.outputs)
        }
        return [
            (indexes.get(found.channel.name if found.channel.call_id is None else found.channel.call_id, 0), found.loop)
            for found in call.found
            if found.loop.kind == "duplicate_calls" or not answer.only_flood
        ]

    # Steps

    def _scan_turn(self, file: str, turn: Turn) -> Scanned | None:
        context = turn.context
        if context.standing == "doubtful":
            return None
        if context.trace is not None:
            trace = self._trace(context.trace)
            trace.has_turns, trace.tool_runs = True, {}
        # The inputs of a file's later calls repeat the steps, as a trace's do.
        scope = context.trace or (file if context.standing == "input" else _unique_id(turn.steps[0].answer))
        cut = self._find_step_loop(turn, scope)
        return Scanned(file, 0, 0, [cut]) if cut else None

    def _find_step_loop(self, turn: Turn, scope: str | None = None) -> Cut | None:
        """Within a scope, a loop is reported only the first time that its steps are met."""
        steps = self._without_floods(turn)
        if len(steps) < 2:
            return None
        keys = list(accumulate(steps, _extend_key, initial=0))[1:] if scope else []
        # A thread's later traces repeat its messages, which keep their ids.
        scopes = [scope, *filter(None, [steps[0].answer and steps[0].answer.message_id])]
        known = 0
        while known < len(keys) and any(hash((name, keys[known])) in self._judged_steps for name in scopes):
            known += 1
        if known == len(steps):
            return None
        self._judged_steps.update(hash((name, key)) for name in scopes for key in keys[known:])
        detector = self._detectors.pop(hash((scope, keys[known - 1])), None) if known else None
        start = known if detector else 0
        detector = detector or StepDetector(self._policy, prompt=turn.context.prompt)
        loop = next(filter(None, (detector.observe(step.tool, step.args, step.result) for step in steps[start:])), None)
        if scope:
            self._detectors[hash((scope, keys[-1]))] = detector
            if len(self._detectors) > _DETECTORS_KEPT:
                del self._detectors[next(iter(self._detectors))]
        if not loop or loop.detected_at <= known:
            return None
        step = steps[loop.detected_at - 1]
        has_prompt = bool(turn.context.prompt().strip())
        return Cut(
            loop=loop,
            line=step.line,
            path=step.path,
            channel="steps",
            tool=step.tool,
            length=len(steps),
            has_prompt=has_prompt,
        )

    def _without_floods(self, turn: Turn) -> list[AgentStep]:
        """Duplicate calls in one response are cut before they run, so they are not a loop of steps as well."""
        is_flood: dict[int, bool] = {}
        for answer in (step.answer for step in turn.steps):
            if answer and len(answer.outputs) > 1 and id(answer) not in is_flood:
                flood = CallFlood(self._policy, prompt=answer.context.prompt)
                calls = (output for output in answer.outputs if output.channel == "tool_args")
                is_flood[id(answer)] = any(flood.add(call.tool or "", call.text) for call in calls)
        return [step for step in turn.steps if not is_flood.get(id(step.answer))]

    def _keep_tool_run(self, file: str, run: ToolRun) -> None:
        trace, step = self._trace(run.context.trace or ""), run.step
        if not trace.has_turns:
            step.args, step.result = _abridged(step.args), _abridged(step.result)
            name = run.context.run and run.context.run.id
            trace.tool_runs[(name, run.started) if name else object()] = run.started, file, step


def _unique_id(answer: Answer | None) -> str | None:
    """The id of a message, unless it is so short that another conversation may use it too."""
    return answer.message_id if answer and len(answer.message_id or "") >= _UNIQUE_ID_LENGTH else None


def _keys_of(output: Output, answer: Answer) -> list[int]:
    """What identifies an output, within its trace and wherever its message is repeated."""
    # Parsers strip text, and each framework spaces arguments in its own way.
    text = output.text.replace(" ", "") if output.channel == "tool_args" else output.text.strip()
    return [hash((scope, text, output.call_id)) for scope in (answer.context.trace, answer.message_id) if scope]


def _is_passed_through(answer: Answer) -> bool:
    """Whether a chain has only returned a long text that it was given."""
    text = answer.outputs[0].text
    return len(text) > _LEAD_IN and answer.is_bare and text in answer.context.prompt()


def _extend_key(key: int, step: AgentStep) -> int:
    """Arguments are left out where there is an id, since each framework writes them anew."""
    return hash((key, step.tool, str(step.call_id or step.args), str(step.result)))


def _abridged(value: object) -> object:
    """Long values stay as different or as equal as they were, and a trace's tool runs take little memory."""
    text = arguments_text(value)
    if len(text) <= 2 * _TOOL_TEXT_KEPT:
        return value
    middle = "".join(chr(ord("g") + int(digit)) for digit in str(abs(hash(text[_TOOL_TEXT_KEPT:-_TOOL_TEXT_KEPT]))))
    return f"{text[:_TOOL_TEXT_KEPT]} {middle} {text[-_TOOL_TEXT_KEPT:]}"


def _cut(answer: Answer, index: int, loop: Loop, found: list[tuple[int, Loop]]) -> Cut:
    output = answer.outputs[index]
    length = chars = len(output.text)
    saved, lead_in = chars - loop.detected_at, output.text[max(0, loop.onset - _LEAD_IN) : loop.onset]
    if loop.kind == "duplicate_calls":
        calls = {at: call for at, call in enumerate(answer.outputs) if call.channel == "tool_args"}
        # A call whose arguments loop has a saving of its own.
        counted = {at for at, other in found if other is not loop}
        saved = sum(len(calls[at].text) for at in list(calls)[loop.detected_at :] if at not in counted)
        length, chars, lead_in = len(calls), sum(len(call.text) for call in calls.values()), ""
    return Cut(
        loop=loop,
        line=answer.context.line,
        path=output.path,
        channel=output.channel,
        tool=output.tool,
        length=length,
        chars=chars,
        saved=saved,
        lead_in=lead_in,
        ending=answer.ending,
        has_prompt=bool(answer.context.prompt().strip()),
    )
