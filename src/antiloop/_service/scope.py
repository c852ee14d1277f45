"""How guards, callbacks and ladders that are nested in one another find each other."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from antiloop._sampling.settings import Sampling
from antiloop._service.background import wait_for_all
from antiloop._service.listener import GRACE_SECONDS
from antiloop._service.service import DetectorService

Labels = dict[str, Any]
"""Fields of `RepetitionDetected` that say who looped."""

CLOSE_SECONDS = 2.0
"""How long to wait for a close that hangs."""

current_scope: ContextVar["Scope | None"] = ContextVar("antiloop_scope", default=None)

_DEFAULT_SERVICE = DetectorService()


class Connection(Protocol):
    """An open response from a model's server."""

    def sever(self) -> "Future[None] | None":
        """Close it now, or start to and return the pending close."""

    def labels(self) -> Labels:
        """What its request says of the model and the sampling."""


@dataclass(frozen=True)
class Plan:
    """A ladder's answer to one loop."""

    ladder: object
    attempt: int
    sampling: Sampling
    following: Sampling | None


class Scope:
    """The extent of a guarded stream or a retried call."""

    lingers = False
    """Whether it stays the current scope while its consumer does other things, which it must not take for its own."""

    awaited_by: "asyncio.Task[Any] | None" = None
    """A task that does nothing but wait for the model calls in this scope, so its cancellation is meant for them."""

    def __init__(self, service: DetectorService | None, parent: "Scope | None") -> None:
        self.parent = parent
        self.service: DetectorService = service or (parent.service if parent else _DEFAULT_SERVICE)
        self.connections: set[Connection] = set()
        self.deliveries: list[Future[None]] = []
        """Listeners' unfinished work on the latest loop within this scope."""
        self.watched = False
        """Whether a stream has been watched within this scope."""
        self.closed = False

    def outwards(self) -> Iterator["Scope"]:
        """This scope and those around it, as far as they are still open."""
        scope: Scope | None = self
        while scope:
            if not scope.closed:
                yield scope
            scope = scope.parent

    def plan(self, *, cut: bool) -> Plan | None:
        """What follows a loop within this scope. None if this scope has no ladder."""
        return None

    def take_response(self) -> bool:
        """Whether a model's response that starts now belongs to this scope."""
        return True

    def sever(self) -> list["Future[None]"]:
        """Close every response that is still open in this scope, and return the closes that are pending."""
        return [closing for connection in self.connections.copy() if (closing := connection.sever())]

    async def settle(self) -> None:
        """Sever, and wait for that and for quick listeners, so that nothing is lost if the program ends next."""
        await wait_for_all(self.sever(), CLOSE_SECONDS)
        await wait_for_all(self.deliveries, GRACE_SECONDS)


def enclosing_scope() -> Scope | None:
    """The scope that a stream or call starting now is part of."""
    return next((scope for scope in _around() if not scope.lingers), None)


def claim_response() -> Scope | None:
    """The scope that a model's response starting now belongs to."""
    return next((scope for scope in _around() if scope.take_response()), None)


def _around() -> Iterator[Scope]:
    scope = current_scope.get()
    return scope.outwards() if scope else iter(())
