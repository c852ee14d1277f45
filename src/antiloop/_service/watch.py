"""One guarded stream, and what follows a loop in it."""

import itertools
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from antiloop._detection.loop import Loop
from antiloop._detection.policy import Channel
from antiloop._service.error import RepetitionError
from antiloop._service.lane import Lane
from antiloop._service.lanes import Lanes
from antiloop._service.report import Announce, Report, make_event
from antiloop._service.scope import Labels, Plan, Scope
from antiloop._service.service import DetectorService

_MAX_REPORTS = 1024

_serials = itertools.count()


class Watch(Scope, Lanes):
    """Readers push text into its lanes, and whoever drives the stream then calls `judge`."""

    def __init__(
        self,
        service: DetectorService | None,
        parent: Scope | None,
        *,
        cuts: bool = True,
        counted: bool = True,
        describe: Callable[[], Labels] = dict,
        announce: Announce | None = None,
    ) -> None:
        Scope.__init__(self, service, parent)
        Lanes.__init__(self, self.service.policy)
        self.cuts = cuts
        self.describe = describe
        self.announce = announce
        self.reports: deque[Report] | None = None
        """Loops that guards within this one have reported."""
        self.event_listener: Announce | None = None
        self.stops_quietly = False
        self.needs_wire = True
        """Whether the stream's chunks may lack reasoning that the HTTP response has."""
        self.hidden_cut: RepetitionError | None = None
        """The error raised for a loop in that reasoning."""
        self.ending = False
        """Whether its responses have been severed, as any further one must be."""
        self._serial = next(_serials)
        self._stream_id: str | None = None
        if parent and parent.lingers:
            self._join_same_call()
        if counted:
            self.service._watches.add(self)
            self.service._tally.add("streams")
            for scope in self.outwards():
                scope.watched = True

    def _join_same_call(self) -> None:
        """Watches of one call with one policy fire on the same token, and the first must know if a cut follows."""
        same = list(itertools.takewhile(lambda scope: scope.lingers, list(self.outwards())[1:]))
        peers = [self, *(s for s in same if isinstance(s, Watch) and s.service.policy == self.service.policy)]
        if any(peer.cuts for peer in peers):
            for peer in peers:
                peer.cuts = True

    def judge(self, labels: Labels | None = None) -> RepetitionError | None:
        """Report the waiting loops. Returns the error if this watch is to cut its stream."""
        hits, self.hits = self.hits, []
        for lane, loop in hits:
            if error := self._judge(lane, loop, labels or {}):
                return error
        return None

    def _judge(self, lane: Lane, loop: Loop, labels: Labels) -> RepetitionError | None:
        text = lane.text
        watches = [scope for scope in self.outwards() if isinstance(scope, Watch)]
        report, plan = self._earlier_report(lane.channel, text), None
        # Whoever cut the call first decides what follows: its error may yet be answered by a retry.
        cuts = self.cuts and not (report and report.cut)
        if report is None:
            plan = self._ask_ladder(cuts)
            event = make_event(loop, lane.channel, {**self.labels(), **labels, "tool": lane.tool}, plan)
            report = Report(event, text, cut=cuts)
            for watch in watches:
                watch.remember(report)
        report.cut |= cuts
        report.watchers.add(self._serial)
        report.publish(self, next((watch.announce for watch in watches if watch.announce), None))
        if not cuts:
            return None
        error = RepetitionError(report.event, text)
        error._ladder = plan.ladder if plan else None
        return error

    def _ask_ladder(self, raises: bool) -> Plan | None:
        for scope in self.outwards():
            raises &= not (isinstance(scope, Watch) and scope.stops_quietly)
            if plan := scope.plan(cut=raises):
                return plan
        return None

    def labels(self) -> Labels:
        self._stream_id = self._stream_id or uuid.uuid4().hex
        return {"stream_id": self._stream_id, **self.describe()}

    def request_labels(self) -> Labels:
        """What the HTTP request says, if there is no doubt which one it is."""
        connections = self.connections.copy()
        return connections.pop().labels() if len(connections) == 1 else {}

    def remember(self, report: Report) -> None:
        self.shared_reports().append(report)
        if self.event_listener:
            self.event_listener(report.event)

    def shared_reports(self) -> deque[Report]:
        if self.reports is None:
            self.reports = deque(maxlen=_MAX_REPORTS)
        return self.reports

    def _earlier_report(self, channel: Channel, text: str) -> Report | None:
        unseen = (report for report in tuple(self.reports or ()) if self._serial not in report.watchers)
        return next((report for report in unseen if report.is_about(channel, text)), None)

    def sever(self) -> list["Future[None]"]:
        self.ending = True
        return super().sever()

    def close(self) -> None:
        """Drop all state. A context that was copied meanwhile may keep the empty shell."""
        self.closed = True
        self.service._watches.discard(self)
        self.restart()
        self.hidden_cut = None
        self.describe, self.announce, self.event_listener, self.reports = dict, None, None, None


def nearest_watch(scope: Scope) -> Watch | None:
    return next((each for each in scope.outwards() if isinstance(each, Watch)), None)
