"""One model call: its text goes in, and a verdict comes out.

A format reads a response and passes what it finds to `add`, `add_arguments` and `end`. Each channel of each choice has
a detector of its own. When one fires, `found` is no longer empty, and the driver calls `judge`, which reports the loop
and returns the error to raise. Servers cut loops too, and `end`, `break_off` and `fail` recognise their ways.
"""

import dataclasses
import re
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from pydantic_core import from_json

from antiloop._core.channel import SILENT_CUT_COPIES, TEXT_LIMIT, Channel
from antiloop._core.events import Action, RepetitionDetected, RepetitionError, Usage
from antiloop._core.ladder import suggest
from antiloop._core.sampling import Sampling
from antiloop._core.scope import Labels, Origin
from antiloop._detection.detector import Detector
from antiloop._detection.echo import Echo
from antiloop._detection.loop import Loop
from antiloop._detection.policy import ChannelName, Policy
from antiloop._detection.steps import CallFlood

MAX_UNREAD = 96
"""How far a driver may let a stream get ahead of its call."""
MAX_CHANNELS = 4096
MAX_OPEN_TOOL_CALLS = 128

PATIENCE = 4000
"""How much further a repetition that seems intended may run. The prompt's length is added, since a copy needs it."""
MAX_PATIENCE = 32_000

_CHARACTERS_PER_TOKEN = 4
_QUOTE = 24
_LAST_ECHO = 400
_CAPPED = frozenset({"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "model_length"})
_SERVER_CUT_REASONS = frozenset({"repetition", "repetition_truncation"})  # vLLM, MiMo
_SERVER_CUT_ERRORS = re.compile("token repeat limit reached|model is repeating the same chunk")  # Ollama, LiteLLM
_NEVER_INTENDED = frozenset({"output_cap", "whitespace_flood", "duplicate_calls", "server_cut"})


class Sink(Protocol):
    """Where a format puts what it reads. `choice` tells apart the answers of one response."""

    def add(self, name: ChannelName, text: str, choice: Hashable = 0) -> None:
        """More text or reasoning. Empty text says that such a block begins."""

    def add_arguments(self, index: Hashable, text: str, tool: Any, call_id: Any, choice: Hashable = 0) -> None:
        """More of a tool call's arguments. The name and id may come only with the first piece."""

    def note_hosted_tool(self) -> None:
        """The server runs a tool itself."""

    def end(self, reason: str | None, choice: Hashable = 0) -> None:
        """The server says that the answer is over, and perhaps why."""

    def break_off(self) -> None:
        """The answer is over although the server has not said so."""

    def fail(self, message: str) -> None:
        """The server reports an error."""


@dataclasses.dataclass(frozen=True)
class Finding:
    channel: Channel
    loop: Loop
    cuts: bool


class Call:
    """One attempt at a model call."""

    def __init__(
        self,
        origin: Origin,
        prompt: Callable[[], str] = str,
        describe: Callable[[], Labels] = dict,
        *,
        only: ChannelName | None = None,
        is_source: bool = True,
    ) -> None:
        """`only` leaves the other channels to an outer guard. Without `is_source`, the text may be second-hand."""
        self.origin = origin
        self.found: list[Finding] = []
        """Loops that have yet to be judged."""
        self.channels: dict[Hashable, Channel] = {}
        self.tools: set[str | None] = set()
        self.ending: str | None = None
        """Why the answer ended, once it has. Empty if the server did not say."""
        self.doubts_endings = False
        """Whether the server may end a loop as if the answer were complete."""
        self.history_length: Callable[[], int] = lambda: len(self.prompt())
        self.tool_calls: deque[Channel] = deque(maxlen=MAX_OPEN_TOOL_CALLS)
        """The latest ones that are complete."""
        self._read_prompt, self._describe, self._only, self._is_source = prompt, describe, only, is_source
        self._known_prompt: str | None = None
        self._open_tools: dict[Hashable, Channel] = {}
        self._floods: dict[Hashable, list[tuple[CallFlood, bool]]] = {}
        self._latest: Channel | None = None
        self.deltas = 0
        """In how many parts the server has sent its text."""
        self._characters = 0
        self.is_patient = bool(origin.retries and origin.retries.is_patient)
        """Whether a repetition that may be intended is allowed to run on for a while."""
        self._given_patience: set[Channel] = set()
        self._deferred: set[tuple[Channel, Channel]] = set()
        self._is_cut = False
        self._observed: dict[Channel, RepetitionDetected] = {}
        spans = [scope for scope in origin.scopes[0 if is_source else 1 :] if scope.calls is not None]
        for scope in spans:
            scope.note_call(self, is_complete=only is None)
        # A call within a guarded stream is part of that stream, and is not counted again.
        if is_source and not any(scope.on_loop for scope in spans):
            origin.services[0]._open(self)

    def prompt(self) -> str:
        if self._known_prompt is None:
            given = (scope.prompt for scope in self.origin.scopes if scope.prompt is not None)
            self._known_prompt = next(given, None) or self._read_prompt()
        return self._known_prompt

    def add(self, name: ChannelName, text: str, choice: Hashable = 0) -> None:
        if text:
            self.append(self.channels.get((choice, name)) or self._open((choice, name), name), text)

    def append(self, channel: Channel, text: str) -> None:
        channel.unread += text
        channel.length += (size := len(text))
        self._latest = channel
        self.deltas += 1
        self._characters += size
        if channel.length >= channel.due:
            self._check(channel)

    def _open(self, key: Hashable, name: ChannelName) -> Channel:
        channel = self.channels[key] = Channel(name)
        self._start_detectors(channel)
        if len(self.channels) > MAX_CHANNELS:
            del self.channels[next(iter(self.channels))]
        return channel

    def _policies(self, name: ChannelName, tool: str | None = None) -> list[tuple[Policy, bool]]:
        policies = self.origin.policies().items() if self._only in (None, name) else ()
        return [(p, cuts) for p, cuts in policies if name in p.channels and tool not in p.exempt_tools]

    def _start_detectors(self, channel: Channel) -> None:
        policies = self._policies(channel.name, channel.tool)
        channel.detectors = [(Detector(policy, prompt=self.prompt), cuts) for policy, cuts in policies]
        channel.skipped, channel.quiet_until = (0, channel.length), None
        channel.schedule()

    def _check(self, channel: Channel) -> None:
        text = channel.take_unread()
        for detector, cuts in channel.detectors if text else ():
            if loop := detector.feed(text):
                self._note(channel, loop, detector, cuts)
        if channel.quiet_until and channel.length > channel.quiet_until():
            self._wake(channel, check=True)
        channel.schedule()

    def go_on_from(self, name: ChannelName, kept: str, clean: int) -> None:
        """Start with the text of an earlier attempt. Only its first `clean` characters count as evidence."""
        channel = self._open((0, name), name)
        channel.unread, channel.length = kept, len(kept)
        channel.take_unread()
        if any(detector.feed(kept[:clean]) for detector, _ in channel.detectors):
            self._start_detectors(channel)
        else:
            channel.skipped = (min(clean, len(kept)), max(0, len(kept) - clean))
            channel.schedule()

    def add_arguments(self, index: Hashable, text: str, tool: Any, call_id: Any, choice: Hashable = 0) -> None:
        key = (choice, index)
        channel = self._open_tools.get(key)
        # Some servers give every call the same index, and some change the id with every piece of one call.
        if channel and tool and (_is_complete(channel.text) if channel.length else call_id != channel.call_id):
            self._close_tool_call(key)
            channel = None
        if channel is None:
            self._close_finished_tool_calls()
            channel = self._open_tools[key] = Channel("tool_args", tool if isinstance(tool, str) else None, call_id)
            self.tools.add(channel.tool)
            self._start_detectors(channel)
        if text:
            self.append(channel, text)

    def _close_finished_tool_calls(self) -> None:
        for key, channel in list(self._open_tools.items()):
            if len(self._open_tools) < MAX_OPEN_TOOL_CALLS and not _is_complete(channel.text):
                return
            self._close_tool_call(key)

    def _close_tool_call(self, key: Any, *, capped: bool = False) -> None:
        channel = self._open_tools.pop(key)
        self._finish(channel, capped=capped and channel is self._latest)
        self.tool_calls.append(channel)
        if key[0] not in self._floods:
            policies = self._policies("tool_args")
            self._floods[key[0]] = [(CallFlood(policy, prompt=self.prompt), cuts) for policy, cuts in policies]
        floods = self._floods[key[0]]
        for flood, cuts in floods.copy():
            if loop := flood.add(channel.tool or "", channel.text):
                floods.remove((flood, cuts))
                if not self._inner_call_used(channel.tool):
                    self.found.append(Finding(channel, loop, cuts))

    def note_hosted_tool(self) -> None:
        pass

    def end(self, reason: str | None, choice: Hashable = 0) -> None:
        self.ending = ending = str(reason or "").lower()
        latest = self._latest
        doubtful = reason is None or self.doubts_endings
        if ending in _SERVER_CUT_REASONS or (doubtful and ending not in _CAPPED and latest and latest.is_repeating):
            self._note_server_cut(copies=2, certain=True)
        self._finish_choice(choice, capped=ending in _CAPPED)
        if ending in _CAPPED and self.origin.retries and self.origin.retries.attempts and not self.found:
            self._note_last_echo()

    def _note_last_echo(self) -> None:
        """A model that has looped once, and then echoes itself up to the token limit, has not recovered."""
        channel = self._latest
        if channel and channel.length <= TEXT_LIMIT and self._policies(channel.name, channel.tool):
            onset = Echo().feed(channel.text)
            if channel.length - onset > _LAST_ECHO:
                reason = "a retry reached the token limit while it echoed its earlier text"
                where = {"onset": onset, "detected_at": channel.length, "period": 0, "repeats": 0}
                loop = Loop(kind="near_repeat", sample=channel.text[onset:], reason=reason, **where)
                self.found.append(Finding(channel, loop, True))

    def finish(self) -> None:
        """The text is over, and its source is not one that says why."""
        self.ending = self.ending or ""
        for choice in {key[0] for key in (*self.channels, *self._open_tools)}:  # type: ignore[index]
            self._finish_choice(choice, capped=False)

    def break_off(self) -> None:
        if self.ending is None:
            self._note_server_cut(copies=SILENT_CUT_COPIES, certain=False)
        self.finish()

    def fail(self, message: str) -> None:
        if _SERVER_CUT_ERRORS.search(message):
            self._note_server_cut(copies=2, certain=True)

    def _finish_choice(self, choice: Hashable, *, capped: bool) -> None:
        last_call = None
        for key, channel in list(self._open_tools.items()):
            if key[0] == choice:  # type: ignore[index]
                last_call = channel
                self._close_tool_call(key, capped=capped)
        text, reasoning = self.channels.get((choice, "text")), self.channels.get((choice, "reasoning"))
        # Reasoning that was followed by an answer has moved on, whatever it ended with.
        if last := text or (None if last_call else reasoning):
            self._finish(last, capped=capped and not last_call)

    def _finish(self, channel: Channel, *, capped: bool) -> None:
        if not channel.detectors and not channel.quiet_until:
            return
        self._check(channel)
        if channel.quiet_until:
            self._wake(channel, check=capped)
        for detector, cuts in channel.detectors:
            if loop := detector.finish(capped):
                self._note(channel, loop, detector, cuts)
        channel.detectors, channel.quiet_until = [], None

    def _note(self, channel: Channel, loop: Loop, detector: Detector, cuts: bool) -> None:
        start, skipped = channel.skipped
        onset = loop.onset + skipped * (loop.onset >= start)
        loop = dataclasses.replace(loop, onset=onset, detected_at=loop.detected_at + skipped)
        if self._defer_to_inner_call(channel, loop):
            return
        is_patient = self.is_patient and channel not in self._given_patience and self.ending not in _CAPPED
        if cuts and is_patient and may_be_intended(channel, loop):
            self._given_patience.add(channel)
            limit = loop.detected_at + min(PATIENCE + len(self.prompt()), MAX_PATIENCE)
            channel.detectors, channel.quiet_until = [], _Patience(limit, loop)
            return
        channel.detectors = [pair for pair in channel.detectors if pair[0] is not detector]
        self.found.append(Finding(channel, loop, cuts))

    def _wake(self, channel: Channel, *, check: bool) -> None:
        """Patience has run out, or the text has gone beyond that of the inner call."""
        waiting = channel.quiet_until
        self._start_detectors(channel)
        if check and isinstance(waiting, _Patience) and channel.is_repeating:
            repeats = (channel.length - waiting.loop.onset) // max(waiting.loop.period, 1)
            self.found.append(
                Finding(channel, dataclasses.replace(waiting.loop, detected_at=channel.length, repeats=repeats), True)
            )

    def _inner_calls(self) -> list["Call"]:
        return [] if self._is_source else [call for call in list(self.origin.scopes[0].calls or ()) if call is not self]

    def _inner_call_used(self, tool: str | None) -> bool:
        return any(call._only is None and tool in call.tools for call in self._inner_calls())

    def _defer_to_inner_call(self, channel: Channel, loop: Loop) -> bool:
        """Text that was judged nearer to the model, where the prompt is known, is not judged again."""
        if channel.name == "tool_args":
            # Frameworks write arguments anew, so their text cannot be compared.
            if deferred := self._inner_call_used(channel.tool):
                channel.detectors = []
            return deferred
        # A call that was cut before any of it was passed on cannot be where this text comes from.
        calls = [c for c in self._inner_calls() if c._only in (None, channel.name) and (c.deltas > 1 or not c._is_cut)]
        known_up_to = max(loop.onset + max(loop.period, 1), loop.detected_at - MAX_UNREAD)
        repetition = channel.text[loop.onset : known_up_to] if calls else ""
        for inner in (inner for call in reversed(calls) for inner in list(call.channels.values()) if repetition):
            at = -1 if (channel, inner) in self._deferred else inner.text.find(repetition)
            if at >= 0 and (shift := loop.onset - at + MAX_UNREAD) + inner.length >= channel.length:
                self._deferred.add((channel, inner))
                channel.detectors, channel.quiet_until = [], lambda: shift + inner.length  # noqa: B023
                return True
        return False

    def _note_server_cut(self, *, copies: int, certain: bool) -> None:
        channel = self._latest or Channel("text")
        if channel in self._observed or self.found or any(call.ending is not None for call in self._inner_calls()[-1:]):
            return
        loop = channel.trailing_repetition(copies)
        if loop or certain:
            self.ending = "repetition"
            nothing = Loop(
                kind="server_cut", onset=channel.length, detected_at=channel.length, period=0, repeats=0, sample=""
            )
            loop = dataclasses.replace(loop or nothing, reason="the server ended the answer because it repeated")
            self.found.append(Finding(channel, loop, self.origin.cuts))

    def tokens_in(self, characters: int) -> int:
        """Most servers send a token at a time. Where the pieces are too long for that, a rule of thumb decides."""
        size = self._characters / self.deltas if self.deltas else _CHARACTERS_PER_TOKEN
        return round(characters / (size if size <= 1.5 * _CHARACTERS_PER_TOKEN else _CHARACTERS_PER_TOKEN))

    def usage(self) -> Usage:
        read = -(-self.history_length() // _CHARACTERS_PER_TOKEN)
        return Usage(input_tokens=read, output_tokens=self.tokens_in(self._characters))

    def looks_intended(self, finding: Finding) -> bool:
        """Whether the copies differ, as the rows of a table do, or are in the prompt."""
        loop = finding.loop
        is_copy = loop.kind != "exact_repeat" or loop.sample.strip()[:_QUOTE] in self.prompt()
        return may_be_intended(finding.channel, loop) and is_copy

    def take_cut(self) -> Finding | None:
        """Report the loops that are only observed, and return the first one that is to be cut."""
        if not self.found:
            return None
        found, self.found = self.found, []
        cut = next((finding for finding in found if finding.cuts), None)
        for finding in found:
            if not finding.cuts and not (cut and cut.channel is finding.channel):
                self._observed[finding.channel] = event = self._event(finding, "observed")
                self.origin.publish(event)
        return cut

    def judge(self) -> RepetitionError | None:
        """Report what has been found. Returns the error if the call is to be cut."""
        finding = self.take_cut()
        return self.cut(finding) if finding else None

    def cut(self, finding: Finding, *, may_retry: bool = True, outcome: Callable[[], Labels] = dict) -> RepetitionError:
        """Ask the ladder what follows, and report the cut. If that is a retry, `outcome` says what is kept for it."""
        channel, loop, retries = finding.channel, finding.loop, self.origin.retries
        text, following, earlier, self._is_cut = channel.text, None, [], True
        fields: Labels = {"usage": self.usage()}
        if retries:
            earlier = retries.attempts.copy()
            fields |= {"attempt": retries.number, "sampling": retries.setup.sampling}
            repetition = text[loop.onset : loop.detected_at] if may_be_intended(channel, loop) else None
            following = retries.plan(repetition, possible=may_retry)
        if following:
            fields |= {"will_retry": True, "suggested": following.sampling, **outcome()}
        event = self._event(finding, "retried" if following else "cut", **fields)
        error = RepetitionError(event, text, earlier, exhausted=retries is not None and following is None)
        if retries:
            retries.attempts.append(error.attempts[-1])
        self.origin.publish(event)
        self._save(channel, event)
        return error

    def _event(self, finding: Finding, action: Action, **fields: Any) -> RepetitionDetected:
        labels = {**self.origin.labels(self._describe()), "tool": finding.channel.tool, **fields}
        return make_event(finding.loop, finding.channel.name, action, labels)

    def _save(self, channel: Channel, event: RepetitionDetected) -> None:
        for service in self.origin.services:
            if service._saver:
                ending = {"finish_reason": self.ending or None, "event": event.model_dump(mode="json")}
                output: dict[str, Any] = {"output": channel.text, "channel": channel.name, "tool": channel.tool}
                if event.kind == "duplicate_calls":
                    output["tool_calls"] = [{"name": call.tool, "args": call.text} for call in self.tool_calls]
                service._saver.deliver({"prompt": self.prompt(), **output, **ending})

    def close(self) -> None:
        """Drop everything but the text, which a guard further out may still ask about."""
        observed, self._observed = self._observed, {}
        for channel, event in observed.items():
            self.origin.has_news = True
            self._save(channel, event)
        for service in self.origin.services[:1]:
            service._close(self)
        for channel in self.channels.values():
            channel.detectors, channel.quiet_until = [], None
        self._open_tools, self._floods = {}, {}
        self.tool_calls.clear()
        self._read_prompt, self._describe, self._known_prompt, self.history_length = str, dict, None, int


@dataclasses.dataclass(frozen=True)
class _Patience:
    """A loop that is allowed to run on to `limit`, in the hope that it ends."""

    limit: int
    loop: Loop

    def __call__(self) -> int:
        return self.limit


def may_be_intended(channel: Channel, loop: Loop) -> bool:
    """A wrong cut in reasoning costs no content, so only answers are given the benefit of the doubt."""
    return channel.name != "reasoning" and loop.kind not in _NEVER_INTENDED


def make_event(loop: Loop, channel: str, action: Action, labels: Labels) -> RepetitionDetected:
    fields = {**dataclasses.asdict(loop), "channel": channel, "action": action, **labels}
    sampling = fields.setdefault("sampling", Sampling(provider="unknown"))
    fields["model"] = fields.get("model") or sampling.model
    if channel != "steps" and "suggested" not in fields:
        fields["suggested"] = suggest(sampling, attempt=fields.get("attempt", 1) + 1)
    return RepetitionDetected(**fields)


def _is_complete(arguments: str) -> bool:
    try:
        return arguments.rstrip().endswith("}") and from_json(arguments) is not None
    except ValueError:
        return False
