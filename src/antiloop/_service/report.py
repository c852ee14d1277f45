"""Turning a loop into one event, however many guards see it."""

import dataclasses
from collections.abc import Callable
from typing import Literal

from antiloop._detection.loop import Loop
from antiloop._detection.policy import Channel
from antiloop._sampling.advance import suggest
from antiloop._sampling.settings import Sampling
from antiloop._service.event import RepetitionDetected, summary
from antiloop._service.log import log_fault, logger
from antiloop._service.scope import Labels, Plan, Scope
from antiloop._service.service import DetectorService

Announce = Callable[[RepetitionDetected], None]
_HEAD = 2000


def make_event(
    loop: Loop, channel: Channel | Literal["steps"], labels: Labels, plan: Plan | None = None
) -> RepetitionDetected:
    fields = {**dataclasses.asdict(loop), "channel": channel, **labels}
    if plan:
        fields |= {"attempt": plan.attempt, "will_retry": plan.following is not None, "sampling": plan.sampling}
    sampling = fields.setdefault("sampling", Sampling(provider="unknown"))
    fields["model"] = fields.get("model") or sampling.model
    if channel != "steps":
        following = plan.following if plan else None
        fields["suggested"] = following or suggest(sampling, attempt=fields.get("attempt", 1) + 1)
    return RepetitionDetected(**fields)


class Report:
    """An event, and who has had it."""

    def __init__(self, event: RepetitionDetected, text: str = "", *, cut: bool = True) -> None:
        self.event = event
        self.cut = cut
        self.watchers: set[int] = set()
        self._head = text[:_HEAD]
        self._services: list[DetectorService] = []
        self._announced = False
        logger.warning("Loop %s: %s", "cut" if cut else "seen", summary(event))

    def is_about(self, channel: str, text: str) -> bool:
        """Guards see one response as different objects under different ids, so only its text identifies it."""
        return channel == self.event.channel and (text.startswith(self._head) or self._head.startswith(text))

    def publish(self, scope: Scope, announce: Announce | None) -> None:
        """Tell each service around `scope`, and the framework, unless they have been told."""
        scopes = list(scope.outwards())
        deliveries = []
        for each in scopes:
            if each.service not in self._services:
                self._services.append(each.service)
                deliveries += each.service._publish(self.event)
        for each in scopes:
            each.deliveries = deliveries
        if announce and not self._announced:
            self._announced = True
            try:
                announce(self.event)
            except Exception as error:
                log_fault("Sending the event to the framework", error)
