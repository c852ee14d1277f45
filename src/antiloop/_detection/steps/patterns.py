"""The ways in which an agent's latest steps can have stopped bringing anything new.

Each search starts at the newest step and walks back until it meets news, so healthy work ends it at once. How much
repetition is enough depends on whether anything could be changing out of sight: a failure that comes again says the
most, and a job that is still running says the least.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from antiloop._detection.steps.calls import Role, speaks_of_repeating
from antiloop._detection.steps.history import MEMORY, NEAR, History, Observation
from antiloop._detection.steps.results import Outcome
from antiloop._detection.steps.wording import Words, fill_a_template, is_prose, overlap, share_with_own_words, words_of

# How many copies of one step make a loop, at the balanced sensitivity.
_FAILING = 3
_PLAIN = 4
_FAILING_WITH_FRESH_IDS = 6
_COURTESIES = 6
_WITH_FRESH_IDS = 8
_BUSY = 9
_TUNED = 10
_POLLING = 12
_ACKNOWLEDGED = 16
_WAITING = 24
_FOR_EACH_CHANGE = 4
_REPEATS_IN_TURN = 3
_LONGEST_TOSS = 80

# How many differently worded calls with one result make a loop.
_REWORDED_FAILURES = 4
_SIMILAR_FAILURES = 5
_VARIED_FAILURES = 6
_FAILURES_FROM_A_TEMPLATE = 12
_REWORDED = 8
_REWORDED_DELIVERIES = 10
_VARIED_QUESTIONS = 16
_SIMILAR = 0.5

_REVERSALS = 6
_STEPS_IN_A_CHANGE = 4

_STALE_MESSAGES = 6
_STALE_MESSAGES_LATE = 9
_WORDS_IN_A_MESSAGE = 6
_MESSAGES_RECALLED = 12
_NEW_WORDS_IN_NEWS = 0.35
_STEM = 5

_LONGEST_STRETCH = 200
_RESULTS_RECALLED = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Pattern:
    kind: str
    reason: str
    steps: Sequence[Observation]
    """The different steps that come round, oldest first."""
    length: int
    """How many of the latest steps the loop covers."""
    period: int
    repeats: int


@dataclass(frozen=True, slots=True)
class _Threshold:
    copies: float
    label: str
    in_rounds: bool = False
    """Whether every step of a cycle must come that often, and not the steps together."""
    in_order: bool = False
    """Whether the steps must also keep their order."""


class PatternSearch:
    """The searches over one state of a history. `factor` stretches every bar."""

    def __init__(self, history: History, factor: float) -> None:
        self._history = history
        self._factor = factor

    def found(self) -> Iterator[Pattern]:
        if self._history.at(0):
            searches = (
                self._exact_cycle,
                self._loose_cycle,
                self._rereading,
                self._rewording,
                self._reversals,
                self._circling_chat,
            )
            yield from filter(None, (search() for search in searches))

    def _bar(self, copies: int) -> int:
        return max(_FAILING, math.ceil(copies * self._factor))

    def _steps(self, start: int, count: int) -> Iterator[Observation]:
        """Newest first, up to the first step that is not known."""
        for age in range(start, start + count):
            if not (step := self._history.at(age)):
                return
            yield step

    def _same_calls(self, age: int, step: Observation) -> Iterator[Observation]:
        """The latest earlier steps with the same call."""
        found = 0
        for older in range(age + 1, min(MEMORY, len(self._history))):
            if self._history.call_at(older) == step.call and (other := self._history.at(older)):
                yield other
                if (found := found + 1) == _RESULTS_RECALLED:
                    return

    def _is_repeat(self, age: int, step: Observation) -> bool:
        return any(other.answer == step.answer for other in self._same_calls(age, step))

    def _is_loose_repeat(self, age: int, step: Observation) -> bool:
        return any(_loose(other) == _loose(step) for other in self._steps(age + 1, NEAR)) or self._is_repeat(age, step)

    def _is_rewording(self, age: int, step: Observation) -> bool:
        """Whether the step gets a known answer with words that were all used before."""
        earlier = list(self._steps(age + 1, NEAR))
        if step.keyed or not any(other.answer == step.answer for other in earlier):
            return False
        return set(step.words).issubset(word for other in earlier for word in other.words)

    def _is_idle(self, age: int, step: Observation) -> bool:
        """Whether a step that is no repeat is still no progress: a thought, or a known failure in known words."""
        if step.role is Role.THINK:
            return step.acknowledged
        return step.outcome.is_error and self._is_rewording(age, step)

    # The same steps, in any order.

    def _exact_cycle(self) -> Pattern | None:
        return self._cycle(_exact, self._is_repeat)

    def _loose_cycle(self) -> Pattern | None:
        return self._cycle(_loose, self._is_loose_repeat)

    def _cycle(
        self, key: Callable[[Observation], int], is_repeat: Callable[[int, Observation], bool]
    ) -> Pattern | None:
        """A run of steps that were all seen before, and that has begun to repeat within itself.

        A second pass over the same steps is checking. The loop starts with the third.
        """
        stretch: list[Observation] = []
        keys: list[int] = []
        counts: Counter[int] = Counter()
        recurring: dict[int, Observation] = {}
        threshold = _Threshold(_PLAIN, "")
        variants: dict[int, set[int]] = {}
        for age, step in enumerate(self._steps(0, MEMORY)):
            if not is_repeat(age, step):
                if age and self._is_idle(age, step):
                    continue
                return None
            stretch.append(step)
            keys.append(key(step))
            counts[key(step)] += 1
            known = variants.setdefault(key(step), set())
            variant = hash((step.call, step.literal_result))
            if counts[key(step)] > 1:
                recurring[key(step)] = step
            # The bar changes only when the stretch gains a step, or a form of one, that it did not have.
            if recurring and (counts[key(step)] == 2 or variant not in known):
                threshold = self._threshold(list(recurring.values()), stretch, key)
            known.add(variant)
            if threshold.copies == math.inf and len(stretch) > NEAR:
                return None
            if not recurring or threshold.copies == math.inf:
                continue
            before = self._history.at(age + 1)
            length = len(stretch) + bool(before and key(before) in counts)
            if self._is_enough(threshold, keys, length, len(counts), len(recurring)) or self._seesaws(stretch):
                return self._cycle_found(key, stretch, age + 1, threshold)
        return None

    def _seesaws(self, stretch: list[Observation]) -> bool:
        """Whether two plain steps have taken turns with nothing between them, and the third turn has begun."""
        if len(stretch) != self._bar(_REPEATS_IN_TURN):
            return False
        latest = list(self._steps(0, len(stretch) + 2))
        keys = list(map(_exact, latest))
        if len(keys) < len(stretch) + 2 or keys[2:] != keys[:-2] or keys[0] == keys[1]:
            return False
        return self._threshold(latest[:2], latest, _exact).copies <= _PLAIN

    def _is_enough(self, threshold: _Threshold, keys: list[int], length: int, distinct: int, recurring: int) -> bool:
        bar = self._bar(int(threshold.copies))
        if threshold.copies == _FAILING and distinct > 1:
            bar = self._bar(_PLAIN)
        # One step that comes back between others, as a list does between its items, is no cycle.
        if distinct > 2 and recurring < max(2, distinct // 8):
            return False
        if length >= _LONGEST_STRETCH:
            return True
        if length < (bar * recurring if threshold.in_rounds else distinct + bar - 1):
            return False
        # Where effects are hidden the order is the work, as with keys that are typed or moves through a maze.
        return not threshold.in_order or 0 < (_period(keys) or 0) <= 2 * distinct

    def _threshold(
        self, recurring: list[Observation], stretch: list[Observation], key: Callable[[Observation], int]
    ) -> _Threshold:
        """The highest bar that any reading of these steps calls for."""
        steps = [step for step in recurring if step.role is not Role.PAUSE and not step.exempt]
        if not steps:
            # Sleeping between the calls of an exempt tool is part of using it.
            return _Threshold(math.inf if any(step.exempt for step in stretch) else _WAITING, "pauses", in_rounds=True)
        if all(step.courtesy for step in steps):
            return _Threshold(_COURTESIES, "courtesies")
        if 2 * sum(step.outcome is Outcome.WAITING for step in steps) >= len(steps):
            return _Threshold(_WAITING, "results that say to wait", in_rounds=True)
        failed = any(step.outcome.failed for step in steps)
        # Setting one value and then another is no second delivery.
        sets_in_turn = len(set(map(key, stretch))) > 1 and all(
            step.role is Role.SEND and not step.has_prose for step in stretch
        )
        delivered = any(step.keyed or (step.delivered and not sets_in_turn) for step in steps)
        options = [_Threshold(_FAILING, "failures") if failed else _Threshold(_PLAIN, "results")]
        keys = set(map(key, steps))
        copies = [step for step in stretch if key(step) in keys]
        if len({(key(step), step.call) for step in copies}) > len(keys):
            options.append(_Threshold(_TUNED, "results with only tuning or captions changed"))
        if len({(key(step), step.literal_result) for step in copies}) > len(keys) and not delivered:
            options.append(
                _Threshold(_FAILING_WITH_FRESH_IDS if failed else _WITH_FRESH_IDS, "results apart from bookkeeping")
            )
        elif all(step.acknowledged for step in steps) and not delivered:
            options.append(_Threshold(_ACKNOWLEDGED, "acknowledgements", in_order=True))
        if all(step.role is Role.REPEAT and step.acknowledged for step in steps):
            options.append(_Threshold(_WAITING, "acknowledgements", in_order=True))
        elif all(step.role is Role.REPEAT and not step.outcome.failed for step in steps):
            options.append(_Threshold(_POLLING, "results of a tool made for repeating"))
        if any(step.outcome is Outcome.BUSY for step in steps):
            options.append(_Threshold(_BUSY, "failures that invite a retry", in_rounds=len(steps) == 1))
        pauses = any(step.role is Role.PAUSE for step in stretch)
        if pauses and not any(step.outcome is Outcome.DONE or step.outcome.is_error for step in steps):
            options.append(_Threshold(_WAITING, "results between pauses", in_rounds=True))
        elif pauses or all(step.role is Role.POLL or step.outcome is Outcome.QUIET for step in steps):
            options.append(_Threshold(_POLLING, "results of polling", in_rounds=True))
        if not failed and (changes := self._changes(recurring)):
            copies_needed = min(_WAITING, _PLAIN + _FOR_EACH_CHANGE * changes)
            options.append(_Threshold(copies_needed, "results after earlier changes", in_rounds=True, in_order=True))
        return max(options, key=lambda option: option.copies * (len(recurring) if option.in_rounds else 1))

    def _changes(self, steps: list[Observation]) -> int:
        """How often the answers to these calls have changed with nothing else done. They may move again."""
        calls = {step.call for step in steps}
        run: list[Observation] = []
        for step in self._steps(0, 2 * NEAR):
            if step.call in calls:
                run.append(step)
            elif step.role is not Role.PAUSE:
                break
        # A coin has only two answers, so each change between neighbours counts as well.
        tosses = (step for step in run if len(step.result_text) <= _LONGEST_TOSS)
        flips = sum(new.call == old.call and new.answer != old.answer for new, old in pairwise(tosses))
        return max(flips, len(set(map(_exact, run))) - len(set(map(_exact, steps))))

    def _cycle_found(
        self, key: Callable[[Observation], int], stretch: list[Observation], length: int, threshold: _Threshold
    ) -> Pattern:
        keys = set(map(key, stretch))
        first_copies = []
        for step in self._steps(length, MEMORY):
            if key(step) not in keys:
                break
            first_copies.append(step)
        covered = [*stretch, *first_copies][::-1]
        steps = list({key(step): step for step in covered}.values())
        period = _period(list(map(key, covered))) or len(steps)
        if all(step.courtesy for step in steps):
            kind = "courtesies"
        elif len({(key(step), step.call) for step in covered}) > len(keys):
            kind = "creeping_argument"
        elif len(steps) > 1:
            kind = "call_cycle"
        else:
            kind = "repeated_failure" if steps[0].outcome.failed else "repeated_call"
        return Pattern(
            kind=kind,
            reason=f"{len(covered)} steps, {len(steps)} of them different, had the same {threshold.label}",
            steps=steps,
            length=length + len(first_copies),
            period=period,
            repeats=max(2, len(covered) // period),
        )

    def _rereading(self) -> Pattern | None:
        """Reads of one text through a window that shifts, but shows no line that was not shown before."""
        last, bar = next(self._steps(0, 1)), self._bar(_TUNED)
        if not last.lines or last.exempt or last.outcome is Outcome.WAITING:
            return None
        reads = list(takewhile(lambda step: step.loose_call == last.loose_call, self._steps(0, NEAR)))
        if len(reads) <= bar or len({step.call for step in reads[:bar]}) < 3:
            return None
        known = {line for step in reads[bar:] for line in step.lines}
        if not all(step.lines and step.lines <= known for step in reads[:bar]):
            return None
        reason = f"{bar} reads in a row showed no line that had not been read"
        return Pattern(kind="creeping_argument", reason=reason, steps=[last], length=bar + 1, period=1, repeats=bar + 1)

    # Different calls with one result.

    def _rewording(self) -> Pattern | None:
        """Calls to one tool that vary their words and get the same answer, with little else learnt meanwhile."""
        last = next(self._steps(0, 1))
        if last.exempt or last.keyed or last.outcome is Outcome.WAITING:
            return None
        if last.role in (Role.PAUSE, Role.REPEAT) and not last.outcome.failed:
            return None
        group: list[Observation] = []
        news = 0
        for age, step in enumerate(self._steps(0, 2 * NEAR)):
            if step.answer != last.answer or (step.tool != last.tool and not last.outcome.is_error):
                if not (self._is_loose_repeat(age, step) or self._is_idle(age, step) or self._is_rewording(age, step)):
                    news += 1
                if news > (1 if last.outcome.failed else 0):
                    return None
                continue
            group.append(step)
            if len(group) > self._bar(_VARIED_QUESTIONS) + news:
                return None
            needed = self._rewordings_needed(group)
            if len({step.literal_result for step in group}) > 1:
                # An answer that quotes the call does say something about that call, as when a path is probed.
                needed = max(needed, self._bar(_REWORDED))
            if len(group) - news >= needed:
                return Pattern(
                    kind="reworded_call",
                    reason=f"{len(group)} calls in varying words met the same "
                    + ("failure" if last.outcome.failed else "result"),
                    steps=[step, last],
                    length=age + 1,
                    period=round((age + 1) / len(group)),
                    repeats=len(group),
                )
        return None

    def _rewordings_needed(self, group: list[Observation]) -> float:
        """How many calls like these make a loop. No number does if they work through a list."""
        texts = list({step.loose_call: step.words for step in group}.values())
        if len(texts) < 3:
            return math.inf
        last, outcome = group[0], group[0].outcome
        own, similar = share_with_own_words(texts), _are_similar(texts)
        one_subject = len({step.subject for step in group}) == 1
        prose = 2 * sum(step.has_prose for step in group) > len(group)
        # Text that is missing from the one file being edited is no answer to anything.
        misses = outcome is Outcome.ABSENT and last.role.writes and last.file and len({s.file for s in group}) == 1
        is_error = outcome.is_error or misses
        if outcome is Outcome.ABSENT and len(texts) - len(set(texts)) > 1:
            return self._bar(_VARIED_FAILURES)  # The same names are being tried with other punctuation.
        if not last.acknowledged and 3 * len(set(texts)) <= len(texts):
            return self._bar(_TUNED)  # Only the punctuation changes.
        # When one explained error meets item after item, the items are not its cause.
        explained = is_error and is_prose(last.result_text.replace(":", ""))
        for_any_item = self._bar(_VARIED_QUESTIONS) if explained else math.inf
        if fill_a_template(texts):
            if outcome is Outcome.REJECTED:
                return self._bar(_VARIED_FAILURES)
            stuck = misses or (is_error and one_subject and own <= 0.5)
            return self._bar(_FAILURES_FROM_A_TEMPLATE) if stuck else for_any_item
        if similar and own < 1 and (is_error or (outcome is Outcome.ABSENT and one_subject and own <= 0.75)):
            # Trying a few similar things on a screen is how one finds out which of them responds.
            explores = own > 0.5 or last.role is Role.INPUT
            return self._bar(_SIMILAR_FAILURES if explores else _REWORDED_FAILURES)
        if is_error:
            related = one_subject or own < 0.75 or outcome is Outcome.REJECTED
            return self._bar(_VARIED_FAILURES) if related else for_any_item
        goes_round = last.role is Role.HANDOFF and 3 * len({step.subject for step in group}) <= len(group)
        if not one_subject and not goes_round:
            return math.inf
        if outcome is Outcome.BUSY:
            return self._bar(_POLLING) if similar and own <= 0.5 else math.inf
        if last.acknowledged or (last.role.writes and not outcome.failed):
            # Orders that all open with one verb and never recur are a list of things to do.
            openings = {tuple(words[:2] for words in step.arguments) for step in group}
            is_list = len(openings) == 1 and len(texts) == len(group)
            return self._bar(_REWORDED_DELIVERIES) if prose and own <= 0.4 and not is_list else math.inf
        if own <= 0.5 and (similar or prose):
            return self._bar(_REWORDED)
        return self._bar(_VARIED_QUESTIONS) if prose and (last.role is Role.READ or outcome.failed) else math.inf

    # Changes that undo each other.

    def _reversals(self) -> Pattern | None:
        """Edits that go back and forth, or a check that swings between known failures, while no result is new."""
        recent = list(self._steps(0, 2))
        if not any(step.outcome.failed for step in recent):
            return None
        recent = list(self._steps(0, 2 * NEAR))
        last_seen = {step.answer: age for age, step in enumerate(recent)}
        news = next(age for age, step in enumerate(recent) if last_seen[step.answer] == age)
        stretch = [step for step in recent[:news] if not step.exempt]
        bar = self._bar(_REVERSALS)
        for first in stretch[:_STEPS_IN_A_CHANGE]:
            if first.outcome.failed:
                same = [step for step in stretch if step.call == first.call][: bar + 1]
                swings = all(new.answer != old.answer and old.outcome.failed for new, old in pairwise(same))
                found = swings and len(same) > bar and all(step.outcome is not Outcome.BUSY for step in same)
            else:
                same = [step for step in stretch if (step.tool, step.file) == (first.tool, first.file)]
                same = [step for step in same if not step.outcome.failed][: bar + 2]
                found = len(same) == bar + 2 and all(map(_goes_back, same, same[1:], same[2:]))
            if found:
                length = next(age for age, step in enumerate(recent) if step is same[-1]) + 1
                return Pattern(
                    kind="undone_changes",
                    reason=f"{bar} changes in a row went back to an earlier state, and no result was new",
                    steps=[same[1], same[0]],
                    length=length,
                    period=round(2 * length / len(same)),
                    repeats=len(same) // 2,
                )
        return None

    # Messages that say nothing new.

    def _circling_chat(self) -> Pattern | None:
        stretch: list[Observation] = []
        for age, step in enumerate(self._steps(0, NEAR)):
            if not step.message or step.exempt or self._is_news(age, step):
                return None
            stretch.append(step)
            messages = [step for step in stretch if step.has_prose and len(step.message) >= _WORDS_IN_A_MESSAGE]
            texts = list(dict.fromkeys(step.message for step in messages))
            speakers = {step.tool for step in stretch}
            # The longer a chat has run, the more of its words are known, and the less that says.
            before = len(self._history) - len(stretch)
            bar = self._bar(min(_STALE_MESSAGES + before // 5, _STALE_MESSAGES_LATE))
            if len(messages) < bar or len(texts) < 3 or fill_a_template(texts):
                continue
            # A tool may be polled, or may work through a list. It has to repeat itself more closely.
            waits = any(step.outcome in (Outcome.WAITING, Outcome.BUSY) for step in stretch)
            bar_alone = self._bar(_WAITING if waits else _REWORDED)
            is_chat = len(speakers) > 1 and not any(step.arguments for step in stretch)
            if is_chat or (len(messages) >= bar_alone and share_with_own_words(texts) <= 0.5):
                return Pattern(
                    kind="circling_chat",
                    reason=f"{len(stretch)} messages in a row brought no new name or number and few new words",
                    steps=list({step.tool: step for step in reversed(stretch)}.values()),
                    length=len(stretch),
                    period=len(speakers),
                    repeats=max(2, len(stretch) // len(speakers)),
                )
        return None

    def _is_news(self, age: int, step: Observation) -> bool:
        """Whether a message brings a new name or number, or many words that the chat has not had lately."""
        earlier = [other for other in self._steps(age + 1, _MESSAGES_RECALLED) if other.message]
        if any(_exact(other) == _exact(step) or other.message == step.message for other in earlier):
            return False
        if step.arguments and all(other.subject != step.subject for other in earlier):
            return True
        own = [other for other in earlier if other.tool == step.tool]
        if any(_has_other_fillings(step.message, other.message) for other in own):
            return True
        stems = _stems(step.message)
        new = stems.difference(*(_stems(other.message) for other in earlier))
        # Common words recur by chance, so they are recalled briefly. Names and numbers do not.
        unheard = new.difference(*(_stems(other.message) for other in self._steps(age + 1, NEAR))) if new else new
        figures = [stem for stem in unheard if not stem.isalpha()]
        has_new_name = not unheard.isdisjoint(_stems(words_of(" ".join(step.names))))
        # A page that is reported again comes with a few stray numbers and names, such as its clock.
        if (figures or has_new_name) and not (own and _reports_again(step, own[0]) and 2 * len(figures) <= len(new)):
            return True
        return len(new) >= _NEW_WORDS_IN_NEWS * len(stems)


def _exact(step: Observation) -> int:
    return hash((step.call, step.answer))


def _loose(step: Observation) -> int:
    return hash((step.loose_call, step.answer))


def _period(keys: list[int]) -> int | None:
    """The length of the shortest unit that the keys repeat at least twice."""
    periods = (period for period in range(1, len(keys) // 2 + 1) if keys[period] == keys[0])
    return next((period for period in periods if keys[period:] == keys[:-period]), None)


def _are_similar(texts: Sequence[Words]) -> bool:
    """Whether most of the texts are close to a neighbour."""
    close = [overlap(set(first), set(second)) >= _SIMILAR for first, second in pairwise(texts)]
    return 2 * sum(close) >= len(close)


def _goes_back(step: Observation, previous: Observation, before: Observation) -> bool:
    """Whether a call works on the same text as the previous one, but is more like the one before that."""
    now, then, earlier = (
        {(words[0], word) for words in other.arguments for word in words} for other in (step, previous, before)
    )
    return overlap(now, earlier) > overlap(now, then) and overlap(set(step.words), set(previous.words)) >= _SIMILAR


def _has_other_fillings(message: Words, earlier: Words) -> bool:
    """Whether a message is an earlier one with a few words or numbers exchanged in place, as in a status report."""
    if len(message) != len(earlier):
        return False
    return 0 < 2 * sum(word != other for word, other in zip(message, earlier, strict=True)) <= len(message)


def _reports_again(step: Observation, previous: Observation) -> bool:
    """Whether a speaker opens with the same line as last time, and goes on in mostly the same words."""
    opening, line_break, _ = step.result_text.partition("\n")
    if not line_break or not previous.result_text.startswith(opening + line_break) or speaks_of_repeating(opening):
        return False
    return overlap(set(step.message), set(previous.message)) > _SIMILAR


def _stems(words: Words) -> set[str]:
    return {word[:_STEM] if word.isalpha() else word for word in words}
