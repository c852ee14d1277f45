"""One call's way through its ladder, for every interface.

A cut asks `plan` what follows, so that its event can say so. Whoever makes the attempts then calls `advance` with the
error, or simply iterates:

    for attempt in retries:
        with attempt:
            return call(retries.sampling)

A cut may be wrong. So the first retry is only a resample, and if the same repetition comes back it is taken as
intended: one further attempt is made with the original settings, and is given patience instead of being cut at once.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from antiloop._core.events import Attempt, RepetitionError
from antiloop._core.ladder import Ladder, advance, begin, changes, is_plain_resample, is_random
from antiloop._core.providers import is_locked
from antiloop._core.sampling import Sampling, Step
from antiloop._core.service import DetectorService
from antiloop._errors import causes

REFUSALS = (400, 422)
"""The statuses with which servers refuse a setting."""

_SHINGLE = 24
_COMPARED = 600
_SAME_SHARE = 0.8


@dataclass(frozen=True)
class Setup:
    """What an attempt calls, and how."""

    sampling: Sampling
    model: Any = None
    """The model object that a step has switched to."""
    patient: bool = False


class Retries:
    """Each loop that is cut uses one step, whichever guard within the call detects it."""

    def __init__(
        self, ladder: Ladder, sampling_of: Callable[[Any], Sampling], service: DetectorService, *, used: int = 0
    ) -> None:
        """`sampling_of` gives the settings of a step's model, or for None those of the call as it stands."""
        self.ladder = ladder
        self.service = service
        self.attempts: list[Attempt] = []
        """The attempts that were cut."""
        self.used = used
        """How many steps have been taken."""
        self.number = used + 1
        """The attempt being made, counting from 1."""
        self.counted = 0
        """How many of `attempts` are in the usage that the final response reports."""
        self.ignored: set[str] = set()
        """Settings that the server has turned out to ignore."""
        self.following: Setup | None = None
        self._sampling_of = sampling_of
        self._lock = threading.Lock()
        self._setup: Setup | None = None
        self._last_step: Setup | None = None
        self._first_repetition: str | None = None
        self._succeeded = False
        if ladder.start:
            first = self._switched(self.original, ladder.start.model)
            self._setup = replace(first, sampling=begin(first.sampling, ladder.start))
        self._start = self._setup
        self._applied: Setup | None = None
        self._on_entry: tuple[int, int, int, Setup | None] = (self.used, self.number, 0, None)

    @cached_property
    def original(self) -> Setup:
        """The call as its caller made it. Read on demand, since a healthy call does not need it."""
        return Setup(self._sampling_of(None))

    @property
    def setup(self) -> Setup:
        """That of the attempt to make now."""
        return self._setup or self.original

    @property
    def is_changed(self) -> bool:
        """False while the call is to be made as it stands."""
        return self._setup is not None

    def pending_step(self) -> Step | None:
        """How `setup` differs from what the caller of the attempt has put into its request. None if it does not."""
        if self._setup is self._applied:
            return None
        before, after = (self._applied or self.original).sampling, self.setup.sampling
        changed = (name for name in Step.model_fields if getattr(after, name) != getattr(before, name))
        return Step.model_construct(**{name: getattr(after, name) for name in changed})

    @property
    def renamed_model(self) -> str | None:
        """The model's name, if a step has changed it for the request that the caller of the attempt has made."""
        applied = self._applied
        is_renamed = applied and applied.model is None and applied.sampling.model != self.original.sampling.model
        return applied.sampling.model if applied and is_renamed else None

    @property
    def is_patient(self) -> bool:
        return self._setup is not None and self._setup.patient

    @property
    def is_resampling(self) -> bool:
        """Whether the planned attempt is the one that finds out if the repetition comes back."""
        return self._first_repetition is not None

    @property
    def switches_object(self) -> bool:
        """Whether the planned attempt needs another model object, which only a framework can call."""
        return self.following is not None and self.following.model is not self.setup.model

    def plan(self, repetition: str | None, *, possible: bool = True) -> Setup | None:
        """Choose what follows a cut. `repetition` is the repeating text, if it is of a kind that may be intended."""
        with self._lock:
            self.following = self._choose(repetition) if possible and self._may_retry() else None
            self.number += 1
        if self.following is None:
            self.service._count("exhausted")
        return self.following

    def _may_retry(self) -> bool:
        return self.ladder.max_retries is None or self.number <= self.ladder.max_retries

    def _choose(self, repetition: str | None) -> Setup | None:
        first, self._first_repetition = self._first_repetition, None
        if first and repetition and _is_same(first, repetition):
            return replace(self._start or self.original, patient=True)
        if self.used >= len(self.ladder.retries):
            return None
        is_first = self.used == 0
        current = self._last_step or self.setup
        self._take_step()
        assert self._last_step
        if is_first and self._last_step.model is current.model:
            self._first_repetition = (
                repetition if is_plain_resample(current.sampling, self._last_step.sampling) else None
            )
        return self._last_step

    def _take_step(self) -> Setup:
        """The setup of the next step, which builds on the step before."""
        current = self._last_step or self.setup
        step = self.ladder.retries[self.used].model_copy(update=dict.fromkeys(self.ignored))
        base = self._switched(current, step.model)
        sampling = base.sampling
        if self.used == 0 and sampling.seed is not None and not changes(sampling, step):
            step = step.model_copy(update={"seed": sampling.seed + 1})
        may_repeat = base != current or (self.used == 0 and is_random(sampling))
        self.used += 1
        self._last_step = Setup(advance(sampling, step, attempt=self.number + 1, may_repeat=may_repeat), base.model)
        return self._last_step

    def start_from(self, steps: int) -> None:
        """Make the first attempt with this many steps applied, as for an agent that has ignored its warning."""
        used, self.used = self.used, 0
        while self.used < steps:
            self._setup = self._start = self._take_step()
        self.used = used

    def _switched(self, current: Setup, model: Any) -> Setup:
        if model is None or model is current.model:
            return current
        if not isinstance(model, str):
            return Setup(self._sampling_of(model), model)
        sampling = current.sampling
        locked_by_request = sampling.locked and not is_locked(sampling.provider, sampling.model, {})
        locked = locked_by_request or is_locked(sampling.provider, model, {})
        return Setup(sampling.model_copy(update={"model": model, "locked": locked}), current.model)

    def advance(self, error: BaseException) -> bool:
        """Whether another attempt follows `error`. If so, `setup` is now that attempt's."""
        while isinstance(error, BaseExceptionGroup) and error.split(RepetitionError)[1] is None:
            error = error.exceptions[0]
        if not isinstance(error, RepetitionError):
            return self.is_refusal(error) and self.withdraw()
        if error.exhausted:
            return False
        if not any(attempt.event is error.event for attempt in self.attempts):
            # The guard that cut it could not see this ladder, as on another thread.
            error.attempts = (*self.attempts, error.attempts[-1])
            self.attempts.append(error.attempts[-1])
            error.exhausted = self.plan(None) is None
        if self.following is None:
            return False
        self._setup = self.following
        self.service._count("retries")
        return True

    def is_refusal(self, error: BaseException) -> bool:
        return _status(error) in REFUSALS

    def withdraw(self) -> bool:
        """Take back the settings that a retry has added and the server has refused. False if there are none."""
        if not self.attempts or self._setup is None:
            return False
        now = self._setup.sampling
        base = Setup(self._sampling_of(self._setup.model)) if self._setup.model else self._start or self.original
        plain = base.sampling.model_copy(update={"model": now.model, "instruction": now.instruction, "locked": True})
        if plain.kwargs() == now.kwargs():
            return False
        self._setup = self._last_step = replace(self._setup, sampling=plain)
        return True

    def repeat(self) -> bool:
        """Whether the present attempt may be made once more."""
        if may_retry := self._may_retry():
            self.number += 1
            self.service._count("retries")
            if (sampling := self.setup.sampling).seed is not None:  # The same seed would get the same reply.
                self._setup = replace(self.setup, sampling=sampling.model_copy(update={"seed": sampling.seed + 1}))
        return may_retry

    def give_up(self) -> RepetitionError:
        """The error for a retry that was announced and could not be completed."""
        self.service._count("exhausted")
        *earlier, last = self.attempts
        return RepetitionError(last.event.model_copy(update={"will_retry": False}), last.text, earlier, exhausted=True)

    def succeed(self) -> None:
        if self.attempts and not self._succeeded:
            self._succeeded = True
            self.service._count("recovered")

    def start_another_call(self) -> None:
        """A further model call within this attempt, such as a fallback's, goes out as its own caller has made it."""
        if self._setup is not self._applied:
            self._setup, self._first_repetition = self._applied, None
        if self._succeeded:  # The loops so far belong to an answer that is complete.
            self.used, self.number, earlier, self._last_step = self._on_entry
            self.attempts, self._succeeded = self.attempts[:earlier], False

    def __iter__(self) -> Iterator[Self]:
        """Yields the context manager of each attempt, which swallows an error only if another attempt follows."""
        while True:
            yield self

    def __enter__(self) -> Self:
        self._applied = self._setup
        self._on_entry = (self.used, self.number, len(self.attempts), self._last_step)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None:
            self.succeed()
        return isinstance(error, Exception) and self.advance(error)


def _is_same(first: str, second: str) -> bool:
    """Whether the end of the second repetition is made of pieces of the first."""
    tail, known = second[-_COMPARED:], first[-4 * _COMPARED :]
    found = [tail[start : start + _SHINGLE] in known for start in range(0, len(tail), _SHINGLE // 3)]
    return sum(found) >= _SAME_SHARE * len(found)


def _status(error: BaseException) -> object:
    """The HTTP status of an SDK's error."""
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        for holder, name in ((cause, "status_code"), (response, "status_code"), (cause, "code")):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return None
