"""Making one answer out of several attempts.

`Recovery` stands between a format and the `Call`. The items of a stream pass through it, and it releases each one at
once unless its text echoes earlier text. On a loop the held items are dropped, and the next attempt goes on from the
text that was kept. A `Join` finds where that attempt's text attaches, so that nothing is said twice or spliced blindly.

What cannot be continued can only start again, and what has been shown cannot be taken back. So tool calls and output
under a schema are held until they are complete. For a caller that does not stream, everything is held.
"""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Protocol, TypeVar

from antiloop._core.call import Call, Finding
from antiloop._core.channel import TEXT_LIMIT
from antiloop._core.events import RepetitionError
from antiloop._core.joins import AskedJoin, Join, RestartedJoin
from antiloop._core.providers import FLAGGED_PREFILL, PLAIN_PREFILL, Prefill, Provider
from antiloop._core.retries import Retries, Setup
from antiloop._core.sampling import Continuation
from antiloop._detection.echo import Echo
from antiloop._detection.loop import Loop
from antiloop._detection.policy import ChannelName

Item = TypeVar("Item")

Holding = Literal["echoes", "answer", "everything"]
"""`answer` lets only reasoning through."""

MIN_KEPT = 200
"""While nothing has been shown, less text than this is generated again rather than continued."""
_MIN_KEPT_WHEN_PATIENT = 2000
"""The original request is the surest way to the answer that it would have had."""
_JOIN_TRIES = 3


class Edit(Protocol[Item]):
    def __call__(self, item: Item, channel: ChannelName, text: str, *, alone: bool = False) -> Item:
        """The item with other text. With `alone`, also without any ending, usage or tool call that it carries."""


@dataclass(slots=True)
class _Held(Generic[Item]):
    item: Item
    channel: ChannelName | None
    start: int
    end: int
    """Where its text lies in its channel."""


def _with_one_copy(text: str, period: int) -> str:
    """The reader has seen a few copies, but the model need not: each one makes it likelier to loop again.

    Whole periods are taken off, so the text still ends as the reader's does.
    """
    while period and len(text) >= 2 * period and text[-period:] == text[-2 * period : -period]:
        text = text[:-period]
    return text


def _is_better_replayed(continuation: Continuation, setup: Setup, loop: Loop | None) -> bool:
    """Whether a stream should get its answer from the original request, whose reply must begin with the kept text."""
    if loop and not continuation.text[: loop.onset].strip():
        return True  # The text is nothing but copies, so going on and starting again look alike.
    # A prefix is computed in other batches than its tokens were, which may tip a greedy model's count of copies.
    is_short = len(continuation.text) < _MIN_KEPT_WHEN_PATIENT
    return setup.sampling.temperature == 0 and (is_short or not continuation.prefill)


def choose_prefill(resume: str, known: Prefill | None, provider: Provider) -> Prefill | None:
    """What `Ladder.resume` makes of what is known of the server."""
    if resume == "prefix":
        return known or (FLAGGED_PREFILL if provider == "openai-compatible" else PLAIN_PREFILL)
    return known if resume == "auto" else None


class Recovery(Generic[Item]):
    """The `Sink` of each attempt in turn. After reading an item into it, the driver gives that item to `push`."""

    def __init__(self, retries: Retries, edit: Edit[Item], *, live: bool, holding: Holding, resumable: bool) -> None:
        """`live` says that the reader sees what is released. Otherwise it can still be dropped."""
        self.retries = retries
        self.continuation: Continuation | None = None
        """What the next attempt goes on from. None if it starts from the beginning."""
        self.rewinds = False
        """Whether what has been released must be dropped before the items that `cut` has returned."""
        self._opening: list[Item] = []
        """The items up to the first text, from which a shorter answer can be made."""
        self._edit, self._live = edit, live
        self._holding: Holding = holding if live else "everything"
        self.is_resumable = resumable and retries.ladder.resume != "never"
        self._kept: dict[ChannelName, str] = {"text": "", "reasoning": ""}
        self._after_replay: Continuation | None = None
        """What to go on from if the model, asked from the start, does not write the kept text again."""
        self._dropped = ""
        """What the cut attempt wrote after the kept text."""
        self._clean = 0
        self._join: Join | None = None
        self._failed_joins = 0
        self._has_hosted_tool = False
        self._is_tool_call_cut = False

    def start(self, call: Call) -> None:
        """Begin an attempt."""
        self.call = call
        self._held: deque[_Held[Item]] = deque()
        self._channel: ChannelName | None = None
        self._item_channel: ChannelName | None = None
        self._item_start = 0
        self._rewritten: dict[ChannelName, str] = {}
        """The text that the item being read is to have instead of its own."""
        self._joined_at: _Held[Item] | None = None
        self._has_tool_call = False
        self._echoes: dict[ChannelName, Echo] = {"text": Echo(), "reasoning": Echo()}
        text = self._kept["text"]
        self._lengths: dict[ChannelName, int] = {"text": len(text), "reasoning": 0}
        self._released = self._lengths.copy()
        self._shown = self._lengths.copy()
        self._gap = "\n\n" if self._kept["reasoning"] and not text else ""
        self._is_opening = not self._live and not text
        if self._is_opening:
            self._opening = []
        self._join = self._new_join(text) if text.strip() else None
        if text:
            call.go_on_from("text", text, self._clean)
            self._echoes["text"].feed(text)

    def _new_join(self, text: str) -> Join:
        if self._is_tool_call_cut:
            return RestartedJoin(text)
        if (continuation := self.continuation) is None:
            return AskedJoin(text, None)
        # The kept text is sent without the whitespace that it ends in.
        following = text[len(text.rstrip()) :] + self._dropped
        if continuation.prefill:
            return Join(continuation.text, "" if continuation.prefill.is_echoed else following)
        return AskedJoin(continuation.text, continuation.last_words, continuation.last_words + following)

    @property
    def has_bad_join(self) -> bool:
        return self._join is not None and self._join.failed

    def add(self, name: ChannelName, text: str, choice: Hashable = 0) -> None:
        if self._item_channel != name:
            self._item_channel, self._item_start = name, self._lengths[name]
        if not text:
            return
        self._channel = name
        if self._join and name == "text":
            self._rewritten[name] = self._attach(self._join.feed(text))
            return
        if self._gap and name == "reasoning":
            self._rewritten[name], text, self._gap = "", self._gap + text, ""
        if name in self._rewritten:
            self._rewritten[name] += text
        self._take(name, text, choice)

    def _attach(self, rest: str | None) -> str:
        if rest is not None:
            self._join = None
            self._take("text", rest, 0)
        return rest or ""

    def _take(self, name: ChannelName, text: str, choice: Hashable) -> None:
        self.call.add(name, text, choice)
        self._lengths[name] += len(text)
        if self._holding == "echoes" or (self._holding == "answer" and name == "reasoning"):
            self._released[name] = self._echoes[name].feed(text)

    def _settle_join(self, rest: str | None) -> None:
        """The reply's text has ended while it was being compared. Its latest item carries what remains of it."""
        text = self._attach(rest)
        if "text" in self._rewritten:
            self._rewritten["text"] = text
        elif text and (held := self._joined_at):
            held.item, held.end = self._edit(held.item, "text", text), self._lengths["text"]

    def add_arguments(self, index: Hashable, text: str, tool: Any, call_id: Any, choice: Hashable = 0) -> None:
        if self._join:
            self._settle_join(self._join.at_tool_call())
        self._has_tool_call, self._channel = True, "tool_args"
        self.call.add_arguments(index, text, tool, call_id, choice)

    def note_hosted_tool(self) -> None:
        self._has_hosted_tool = True
        self._has_tool_call = False
        # What the tool has returned cannot be sent back, so a stream has no second attempt to test a repetition with.
        self.call.is_patient |= self._live

    def end(self, reason: str | None, choice: Hashable = 0) -> None:
        if self._join:
            self._settle_join(self._join.feed("", is_last=True))
        if not self._join:
            self.call.end(reason, choice)

    def break_off(self) -> None:
        if self._join:
            self._settle_join(self._join.feed("", is_last=True))
        self.call.break_off()

    def fail(self, message: str) -> None:
        self.call.fail(message)

    def push(self, item: Item) -> list[Item]:
        """Take the item that has just been read. Returns the items to release."""
        name, self._item_channel = self._item_channel, None
        while self._rewritten:
            item = self._edit(item, *self._rewritten.popitem())
        held = _Held(item, name, self._item_start, self._lengths[name] if name else 0)
        if self._has_tool_call:
            held.channel = "tool_args"
        self._held.append(held)
        if self._is_opening:
            self._opening.append(item)
            self._is_opening = not self._lengths["text"]
        if self._join and (name == "text" or self._joined_at):
            self._joined_at = held if name == "text" else self._joined_at
            return []
        return [] if self.call.found or self.has_bad_join else self.release()

    def release(self) -> list[Item]:
        if self.call.ending is not None and self._holding != "everything":
            return self.flush()
        return self._release(self._is_free)

    def showable_unread(self, name: ChannelName, batch: int) -> int:
        """How much more of this channel may be shown before it is read. `Echo` decides at multiples of a batch."""
        is_waiting = self._held or self._join or self._gap or self._has_tool_call or self._channel != name
        length = self._lengths[name]
        return 0 if is_waiting or self._released[name] < length else batch - length % batch

    def add_shown(self, name: ChannelName, text: str) -> None:
        """Read tokens that were shown within `showable_unread`."""
        self._take(name, text, 0)
        self._shown[name] = self._lengths[name]

    def _is_free(self, held: _Held[Item]) -> bool:
        name = held.channel
        if name is None:
            return self._live
        if name == "tool_args":
            return self._has_hosted_tool and not self._has_tool_call and self._holding == "echoes"
        if self._holding == "everything" or (self._holding == "answer" and name == "text"):
            return False
        return held.end <= self._released[name] or name != self._channel

    def _release(self, is_free: Callable[[_Held[Item]], bool]) -> list[Item]:
        items = []
        while self._held and is_free(self._held[0]):
            held = self._held.popleft()
            items.append(held.item)
            if held.channel:
                self._shown[held.channel] = held.end
        return items

    def flush(self) -> list[Item]:
        """Release everything, as the attempt has ended without a loop."""
        return self._release(lambda _: True)

    @property
    def _has_shown(self) -> bool:
        return self._live and bool(self._shown["text"] or "tool_args" in self._shown)

    def _can_resume(self, finding: Finding) -> bool:
        is_kept_whole = max(self._lengths.values()) <= TEXT_LIMIT
        return self.is_resumable and is_kept_whole and not self._has_hosted_tool and finding.loop.kind != "output_cap"

    def can_follow(self, finding: Finding) -> bool:
        """Whether another attempt could follow this loop without the reader discarding anything."""
        return self._can_resume(finding) or not self._has_shown

    def cut(self, finding: Finding, prefill: Prefill | None) -> tuple[list[Item], RepetitionError]:
        """Decide what to keep, and report the loop. Returns the last items to release, and the error."""
        name, loop, self.rewinds = finding.channel.name, finding.loop, False
        has_shown, can_resume = self._has_shown, self._can_resume(finding)
        keep = {"text": self._shown["text"], "reasoning": self._shown["reasoning"]}
        is_first = not self.retries.attempts
        if can_resume and name == "text" and self._live:
            keep["text"] = max(keep["text"], loop.onset)
        elif can_resume and name == "text":
            # The resample goes on from where a reader would be. Later ones do better from before the first copy.
            unechoed = Echo().feed(finding.channel.text[: loop.detected_at]) if is_first else 0
            keep["text"] = max(unechoed, loop.onset)
        elif can_resume and name == "reasoning" and prefill and prefill.takes_reasoning:
            keep["reasoning"] = max(keep["reasoning"], loop.onset + loop.period)

        def decide() -> dict[str, Any]:
            if self.retries.switches_object:
                return {}  # Another model object takes over, with a message of its own.
            following = self.retries.following
            least = _MIN_KEPT_WHEN_PATIENT if following and following.patient else MIN_KEPT
            if is_first and prefill and name == "text" and self.call.looks_intended(finding):
                least = 1  # From the start, a hotter model may leave out repetition that was right.
            if not has_shown and (not can_resume or name == "tool_args" or max(keep.values()) < least):
                keep.update(text=0, reasoning=self._shown["reasoning"] if self._live else 0)
            return {"kept": keep.get(name, 0), "message_id": None}

        error = self.call.cut(finding, may_retry=self.can_follow(finding), outcome=decide)
        if error.exhausted or self.retries.switches_object:
            return [], error
        if name == "text":
            # The resample is judged exactly as the first attempt was, so that the same text is known again.
            self._clean = keep["text"] if is_first else loop.onset + loop.period
        self._is_tool_call_cut = name == "tool_args" or (self._is_tool_call_cut and name == "reasoning")
        return self._keep(keep, name, loop, prefill), error

    def _keep(self, keep: dict[Any, int], looped: ChannelName, loop: Loop, prefill: Prefill | None) -> list[Item]:
        texts = {name: channel.text for name in keep if (channel := self.call.channels.get((0, name)))}
        is_new_text = keep["text"] > self._shown["text"]
        if is_new_text:
            keep["reasoning"] = self._lengths["reasoning"]
        items = []
        self.rewinds = 0 < keep["text"] < self._shown["text"]
        if self.rewinds:
            *items, first = self._opening
            items.append(self._edit(first, "text", texts["text"][: keep["text"]], alone=True))
        elif keep[looped if looped in keep else "text"] > self._shown.get(looped, TEXT_LIMIT):
            # The last item may carry the ending of the attempt, so it is never released as it is.
            last = self._held[-1]
            items = self._release(lambda h: h is not last and (h.channel is None or h.end <= keep.get(h.channel, -1)))
            part = self._held[0]
            if part.channel == looped and part.start < keep[looped]:
                items.append(self._edit(part.item, looped, texts[looped][part.start : keep[looped]], alone=True))
            else:
                keep[looped] = self._shown[looped]
        text, self._dropped = texts.get("text", "")[: keep["text"]], texts.get("text", "")[keep["text"] :]
        reasoning = self._kept["reasoning"] + texts.get("reasoning", "")[: keep["reasoning"]]
        starts_afresh = not self._live and not text and not keep["reasoning"]
        self._kept = {"text": text, "reasoning": "" if starts_afresh else reasoning}
        self._continue_with(prefill, loop if looped == "text" else None)
        return items

    def _continue_with(self, prefill: Prefill | None, loop: Loop | None) -> None:
        text, used = self._kept["text"], len(self._kept["text"])
        reasoning = self._kept["reasoning"] if prefill and prefill.takes_reasoning and self.is_resumable else ""
        following = self.retries.following
        if loop and following and not following.patient and not self.retries.is_resampling:
            text = _with_one_copy(text, loop.period)
        self.continuation = self._after_replay = None
        if self._is_tool_call_cut or not (text.strip() or reasoning):
            return
        continuation = Continuation(text, prefill, reasoning, self.call.tokens_in(used + len(reasoning)))
        if self._live and following and following.patient and _is_better_replayed(continuation, following, loop):
            self._after_replay = continuation
        else:
            self.continuation = continuation

    def try_another_join(self, *, without_prefix: bool = False) -> bool:
        """After a bad join, or a continuation that the server has refused. False if the answer cannot be completed."""
        self._failed_joins += 1
        continuation = self.continuation
        if not self._live or not self._kept["text"].strip():
            self.continuation = None
            self._kept = {"text": "", "reasoning": self._kept["reasoning"] if self._live else ""}
            return continuation is not None
        if self._failed_joins >= _JOIN_TRIES or (without_prefix and not (continuation and continuation.prefill)):
            return False
        if continuation is None and self._after_replay:
            self.continuation = self._after_replay
            return self.retries.repeat()
        self.continuation = replace(continuation or Continuation(self._kept["text"], None), prefill=None, reasoning="")
        return without_prefix or self.retries.repeat()
