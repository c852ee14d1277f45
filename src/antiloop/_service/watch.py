"""The detection state of one guarded stream."""

import itertools
import uuid
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

from antiloop._detection.loop import Loop
from antiloop._detection.policy import Channel
from antiloop._service.error import RepetitionError
from antiloop._service.lane import Lane
from antiloop._service.log import logger
from antiloop._service.report import Announce, Report, make_event
from antiloop._service.scope import Labels, Plan, Scope
from antiloop._service.service import DetectorService

MAX_RUNS = 4096
"""Unfinished model calls that one stream may interleave. Beyond it the oldest starts afresh."""
MAX_CALLS = 128
"""Tool calls that one response may interleave. Beyond it the oldest starts afresh."""
_MAX_REPORTS = 1024
_SILENT_CHUNKS = 100

_serials = itertools.count()


class Watch(Scope):
    """A lane for each run and channel. Readers push text in; whoever drives the stream then calls `judge`."""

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
        super().__init__(service, parent)
        self.cuts = cuts
        self.describe = describe
        self.announce = announce
        self.hits: list[tuple[Lane, Loop]] = []
        """Loops that wait for `judge`."""
        self.reports: deque[Report] | None = None
        """Loops that guards within this one have reported."""
        self.event_listener: Announce | None = None
        self.needs_wire = True
        """Whether the stream's chunks may lack reasoning that the HTTP response has."""
        self.sees_wire = False
        self.hidden_cut: RepetitionError | None = None
        self.ending = False
        self.stops_quietly = False
        self._runs: dict[Hashable, dict[Hashable, Lane]] = {}
        self._serial = next(_serials)
        self._stream_id: str | None = None
        self._silence = 0
        self._warned = False
        self._has_read = False
        self._has_skipped = False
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

    def add(self, run: Hashable, channel: Any, text: str) -> None:
        """`channel` may also be the key of a tool call's lane."""
        try:
            lane = self._runs[run][channel]
        except KeyError:
            lane = self.lane(run, channel)
        lane.pieces.append(text)
        lane.room -= len(text)
        if lane.room <= 0:
            self.flush(lane)

    def flush(self, lane: Lane) -> None:
        if (loop := lane.flush()) is not None:
            self.hits.append((lane, loop))

    def lane(self, run: Hashable, channel: Channel) -> Lane:
        lanes = self._lanes(run)
        if channel not in lanes:
            lanes[channel] = Lane(self.service.policy, channel)
        return lanes[channel]

    def add_args(self, run: Hashable, index: Hashable, text: str, tool: str | None, call_id: object) -> None:
        lanes = self._lanes(run)
        key = ("call", call_id if index is None else index)
        lane = lanes.get(key)
        # Some servers give every call the same index, and some give whole calls with neither index nor id.
        if lane is None or (call_id and lane.call_id and call_id != lane.call_id) or (tool and key[1] is None):
            lane = lanes[key] = Lane(self.service.policy, "tool_args", tool, call_id)
            if len(lanes) > MAX_CALLS:
                del lanes[next(old for old in lanes if isinstance(old, tuple))]
        if text:
            self.add(run, key, text)

    def end(self, run: Hashable) -> None:
        self._runs.pop(run, None)

    def restart(self) -> None:
        self._runs.clear()

    def silence(self) -> None:
        self._silence += 1
        if self._silence == _SILENT_CHUNKS and not self.sees_wire and not self._runs:
            self.warn(
                "A model sends only empty chunks. If it is reasoning, its LangChain class drops that text, so a loop "
                "in it cannot be seen from here. To watch it, give the model a guarded HTTP client, as in "
                "ChatOpenAI(http_async_client=antiloop.http.guard_client(httpx2.AsyncClient()))."
            )

    def skip(self) -> None:
        self._has_skipped = True

    def finish(self) -> None:
        """The stream has ended by itself."""
        if self._has_skipped and not self._has_read:
            self.warn(
                "A guarded graph stream had no model tokens, so nothing was checked. Add 'messages' to stream_mode."
            )

    def warn(self, message: str) -> None:
        """Say that part of this stream goes unchecked, once."""
        if not self._warned:
            self._warned = True
            logger.warning(message)

    def channels(self, run: Hashable) -> set[Channel]:
        """The channels on which `run` has had text."""
        return {lane.channel for lane in self._runs.get(run, {}).values()}

    def _lanes(self, run: Hashable) -> dict[Hashable, Lane]:
        lanes = self._runs.get(run)
        if lanes is None:
            lanes = self._runs[run] = {}
            self._has_read = True
            if len(self._runs) > MAX_RUNS:
                del self._runs[next(iter(self._runs))]
        return lanes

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
        connections = self.connections.copy()
        of_request = connections.pop().labels() if len(connections) == 1 else {}
        return {"stream_id": self._stream_id, **of_request, **self.describe()}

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
        self._runs.clear()
        self.hidden_cut = None
        self.describe, self.announce, self.event_listener, self.reports = dict, None, None, None


def nearest_watch(scope: Scope) -> Watch | None:
    return next((each for each in scope.outwards() if isinstance(each, Watch)), None)
