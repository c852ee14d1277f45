"""The retry decision, for every interface."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from antiloop._sampling.advance import advance, begin
from antiloop._sampling.ladder import Ladder
from antiloop._sampling.settings import Sampling
from antiloop._service.error import RepetitionError
from antiloop._service.scope import Plan, Scope, current_scope, enclosing_scope
from antiloop._service.service import DetectorService


@dataclass(frozen=True)
class Attempt:
    """What to call, and how."""

    sampling: Sampling
    model: Any = None
    """The model object that a step has switched to."""


class Climb(Scope):
    """One call's way up a ladder. Each loop that is cut within it uses one step, whoever detects it."""

    def __init__(
        self, ladder: Ladder, sampling_of: Callable[[Any], Sampling], service: DetectorService | None, *, loops: int = 0
    ) -> None:
        """`sampling_of` gives the settings of a step's model, or for None those of the call as it stands."""
        super().__init__(service, enclosing_scope())
        self._steps = ladder.retries
        self._sampling_of = sampling_of
        self._lock = threading.Lock()
        self._identity = object()
        self._next: Attempt | None = None
        self.loops = loops
        self.retried = False
        self.attempt: Attempt | None = None
        """None while the call is to be made as it stands."""
        if ladder.start:
            first = self._switch(self._current(), ladder.start.model)
            self.attempt = Attempt(begin(first.sampling, ladder.start), first.model)

    def plan(self, *, cut: bool) -> Plan:
        with self._lock:
            current, attempt, following = self._current(), self.loops + 1, None
            if cut and self.loops < len(self._steps):
                step = self._steps[self.loops]
                base = self._switch(current, step.model)
                switched = base.model is not current.model or base.sampling != current.sampling
                following = advance(base.sampling, step, attempt=attempt + 1, switched=switched)
                self._next = Attempt(following, base.model)
            self.loops += cut
            return Plan(self._identity, attempt, current.sampling, following)

    @property
    def sampling(self) -> Sampling:
        """The settings of the attempt to make now."""
        return self._current().sampling

    def _current(self) -> Attempt:
        return self.attempt or Attempt(self._sampling_of(None))

    def _switch(self, current: Attempt, model: Any) -> Attempt:
        if model is None or model is current.model:
            return current
        if isinstance(model, str):
            return Attempt(current.sampling.model_copy(update={"model": model}), current.model)
        return Attempt(self._sampling_of(model), model)

    def retries(self, error: BaseException) -> bool:
        """Whether another attempt follows `error`. If so, `attempt` is now that one."""
        while isinstance(error, BaseExceptionGroup) and error.split(RepetitionError)[1] is None:
            error = error.exceptions[0]
        if not isinstance(error, RepetitionError):
            return False
        if error._ladder is None:
            # It was detected out of this scope's sight, as on another thread.
            error._ladder, will_retry = self._identity, self.plan(cut=True).following is not None
        elif error._ladder is self._identity:
            will_retry = error.event.will_retry
        else:
            return False
        if not will_retry or self._next is None:
            self.service._tally.add("exhausted")
            return False
        self.attempt, self.retried, self.watched = self._next, True, False
        self.service._tally.add("retries")
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        self.closed = True
        if kind is None and self.retried:
            self.service._tally.add("recovered")

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = current_scope.set(self)
        try:
            yield
        finally:
            current_scope.reset(token)
