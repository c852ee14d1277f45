"""The guards that are in force for a model call.

Guards nest: a callback on a model, in a retried chain, in a guarded stream. Each is a `Scope`, which holds only its
settings. The call is judged once, as near to the model as antiloop can get, for all the scopes around it. That is why a
loop gives one event however many guards there are.
"""

import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableSet, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from antiloop._core.events import RepetitionDetected, summary
from antiloop._core.ladder import Ladder
from antiloop._core.retries import Retries
from antiloop._core.service import DEFAULT_SERVICE, DetectorService
from antiloop._detection.policy import Policy
from antiloop._errors import check_choice, check_type, log_fault, logger

if TYPE_CHECKING:
    from antiloop._core.call import Call

OnLoop = Literal["raise", "stop", "observe"]
Labels = dict[str, Any]
"""Fields of `RepetitionDetected` that say who looped."""

MAX_CALLS = 4096
"""How many model calls one stream keeps track of. Beyond it the oldest is forgotten."""

current_scope: ContextVar["Scope | None"] = ContextVar("antiloop_scope", default=None)


@dataclass(eq=False)
class Scope:
    """The settings of one guard."""

    service: DetectorService | None = None
    on_loop: OnLoop | None = "raise"
    """None for `retry`, which has a ladder but leaves the watching to guards within it."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    prompt: str | None = None
    ladder: Ladder | None = None
    """Set if an HTTP request under this guard is to recover by itself."""
    retries: Retries | None = None
    """Set if whoever made this scope makes the attempts."""
    is_seamless: bool = False
    """Whether a request has taken up `ladder`, so that the attempt's output is final as it comes."""

    # These are for a scope that spans one stream or one retried function.
    parent: "Scope | None" = None
    calls: "deque[Call] | None" = None
    """The calls that have been judged within it."""
    event: RepetitionDetected | None = None
    own_runs: MutableSet[Any] = field(default_factory=set)
    """Framework calls that do nothing but feed the stream, and are closed with it."""
    judged_runs: dict[object, None] = field(default_factory=dict)
    """The names under which the chunks of calls that are judged at their source reach the stream."""
    has_judged_at_source: bool = False
    """Whether any of `calls` has read a model's own output."""
    closed: bool = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = current_scope.set(self)
        try:
            yield
        finally:
            current_scope.reset(token)

    def note_call(self, call: "Call", *, is_complete: bool) -> None:
        """`is_complete` says that the call is judged on all its channels."""
        if self.calls is not None:
            self.calls.append(call)
            self.has_judged_at_source |= is_complete

    def note_run(self, *names: str) -> None:
        if len(self.judged_runs) >= 2 * MAX_CALLS:
            self.judged_runs = {}
        self.judged_runs.update(dict.fromkeys(names))

    def close(self) -> None:
        """A task that was started meanwhile may keep this scope in its context for long, so its state is dropped."""
        self.closed, self.calls, self.retries, self.judged_runs = True, None, None, {}


def checked_scope(
    service: DetectorService | None,
    on_loop: OnLoop,
    *,
    metadata: Mapping[str, Any] | None = None,
    prompt: str | None = None,
    ladder: Ladder | None = None,
    may_stop: bool = False,
) -> Scope:
    """A scope from a user's arguments, so that a bad one fails where it is given."""
    check_choice("on_loop", on_loop, "raise", *["stop"] * may_stop, "observe")
    own = dict(check_type("metadata", metadata, Mapping) or {})  # type: ignore[type-abstract]
    return Scope(
        check_type("service", service, DetectorService), on_loop, own, check_type("prompt", prompt, str), ladder
    )


def open_scopes(innermost: Scope | None = None) -> list[Scope]:
    """The scopes that the running code is in, from the innermost outwards."""
    scopes, scope = [], innermost or current_scope.get()
    while scope:
        if not scope.closed:
            scopes.append(scope)
        scope = scope.parent
    return scopes


def service_of(scopes: Sequence[Scope]) -> DetectorService:
    """A guard without a service uses that of the nearest guard around it."""
    return next((scope.service for scope in scopes if scope.service), DEFAULT_SERVICE)


@dataclass(eq=False)
class Origin:
    """Who makes a call, under which guards, and who is told of its loops."""

    scopes: list[Scope]
    """From the innermost outwards."""
    describe: Callable[[], Labels] = dict
    announce: Callable[[RepetitionDetected], None] | None = None
    """Sends an event to the framework's own streams."""
    policy: Policy | None = None
    """Replaces the services' policies for this call."""
    retries: Retries | None = None
    """The ladder that answers a cut."""
    has_news: bool = False
    """Whether listeners have been given an event since a driver last waited for them."""

    def __post_init__(self) -> None:
        self.retries = self.retrying.retries if self.retrying else None

    @cached_property
    def retrying(self) -> Scope | None:
        """The nearest scope with a ladder, unless a guard that stops quietly hides the cut from it."""
        deciding = (
            s for s in self.scopes if s.on_loop == "stop" or ((s.ladder or s.retries) and s.on_loop != "observe")
        )
        nearest = next(deciding, None)
        return nearest if nearest and nearest.on_loop != "stop" else None

    @cached_property
    def stream_id(self) -> str:
        return uuid.uuid4().hex

    @property
    def services(self) -> list[DetectorService]:
        return list(dict.fromkeys(service_of(self.scopes[index:]) for index in range(len(self.scopes))))

    def policies(self) -> dict[Policy, bool]:
        """Each policy in force, and whether a guard with that policy cuts."""
        found: dict[Policy, bool] = {}
        for index, scope in enumerate(self.scopes):
            if scope.on_loop:
                policy = self.policy or service_of(self.scopes[index:]).policy
                found[policy] = scope.on_loop != "observe" or found.get(policy, False)
        return found

    @property
    def cuts(self) -> bool:
        return any(scope.on_loop in ("raise", "stop") for scope in self.scopes)

    def labels(self, known: Labels) -> Labels:
        """Whoever made the call knows its ids and its model better than the response does."""
        labels = {"stream_id": self.stream_id, **known, **self.describe()}
        own = {key: value for scope in reversed(self.scopes) for key, value in scope.metadata.items()}
        return {**labels, "metadata": {**labels.get("metadata", {}), **own}}

    def publish(self, event: RepetitionDetected) -> None:
        logger.warning("Loop %s: %s", event.action, summary(event))
        self.has_news = True
        for scope in self.scopes:
            if scope.calls is not None:
                scope.event = event
        for service in self.services:
            service._publish(event)
        if self.announce:
            try:
                self.announce(event)
            except Exception as error:
                log_fault("Sending the event to the framework", error)

    def take_news(self) -> list[DetectorService]:
        """The services whose listeners are worth waiting for."""
        had_news, self.has_news = self.has_news, False
        return self.services if had_news else []
