"""The detectors of one stream."""

from collections.abc import Hashable
from typing import Any

from antiloop._detection.loop import Loop
from antiloop._detection.policy import Channel, Policy
from antiloop._service.lane import Lane
from antiloop._service.log import logger

MAX_RUNS = 4096
"""Unfinished model calls that one stream may interleave. Beyond it the oldest starts afresh."""
MAX_CALLS = 128
"""Tool calls that one response may interleave. Beyond it the oldest starts afresh."""
_SILENT_CHUNKS = 100


class Lanes:
    """A lane for each run and channel: the sink of the readers. Says so when it is given nothing to check."""

    def __init__(self, policy: Policy) -> None:
        self.hits: list[tuple[Lane, Loop]] = []
        """Loops that have yet to be reported."""
        self.sees_wire = False
        self._policy = policy
        self._runs: dict[Hashable, dict[Hashable, Lane]] = {}
        self._silence = 0
        self._warned = False
        self._has_read = False
        self._has_skipped = False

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
            lanes[channel] = Lane(self._policy, channel)
        return lanes[channel]

    def add_args(self, run: Hashable, index: Hashable, text: str, tool: str | None, call_id: object) -> None:
        lanes = self._lanes(run)
        key = ("call", call_id if index is None else index)
        lane = lanes.get(key)
        # Some servers give every call the same index, and some give whole calls with neither index nor id.
        if lane is None or (call_id and lane.call_id and call_id != lane.call_id) or (tool and key[1] is None):
            lane = lanes[key] = Lane(self._policy, "tool_args", tool, call_id)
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
                "A guarded stream had no model tokens, so nothing was checked. For a graph, add 'messages' to "
                "stream_mode; for a chain that parses its output, use RepetitionCallbackHandler."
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
