"""What a guard does with each chunk, for sync and async streams alike."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from antiloop._detection.policy import Channel
from antiloop._service.arguments import check_choice, check_type
from antiloop._service.error import RepetitionError
from antiloop._service.event import RepetitionDetected
from antiloop._service.lane import Lane
from antiloop._service.scope import Labels, Scope, enclosing_scope
from antiloop._service.service import DetectorService
from antiloop._service.watch import Watch
from antiloop._streams.readers import Sink, labels_of, read

OnLoop = Literal["raise", "stop", "observe"]
ReadChunk = Callable[[Any], str | Mapping[Channel, str | None] | None]

_SDKS = frozenset({"openai", "anthropic", "litellm"})
"""Their chunks hide nothing."""
_MAX_CAUSES = 16


class Checker:
    """A guard's settings, and its outcome."""

    def __init__(
        self,
        service: DetectorService | None,
        on_loop: OnLoop = "raise",
        read_chunk: ReadChunk | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        check_choice("on_loop", on_loop, *get_args(OnLoop))
        if read_chunk is not None and not callable(read_chunk):
            raise TypeError(f"read must be a function of one chunk, not {type(read_chunk).__name__}")
        self._service = check_type("service", service, DetectorService)
        self._on_loop = on_loop
        self._metadata = dict(check_type("metadata", metadata, Mapping) or {})  # type: ignore[type-abstract]
        self._has_read = False
        self._read: Callable[[Any, Sink], bool] = _adapt(read_chunk) if read_chunk else read
        self.event: RepetitionDetected | None = None

    def start(self, stream: object, parent: Scope | None) -> Watch:
        watch = Watch(
            self._service, parent or enclosing_scope(), cuts=self._on_loop != "observe", describe=self._describe
        )
        watch.event_listener = self._note
        watch.stops_quietly = self._on_loop == "stop"
        watch.needs_wire = type(stream).__module__.partition(".")[0] not in _SDKS
        return watch

    def _describe(self) -> Labels:
        return {"metadata": self._metadata}

    def _note(self, event: RepetitionDetected) -> None:
        self.event = event

    def check(self, chunk: Any, watch: Watch) -> Lane | None:
        """Raises if the stream is to be cut. After a plain string, returns the lane that further ones can go to."""
        if self._read(chunk, watch):
            self._has_read = True
        else:
            self._unreadable(chunk, watch)
        if watch.hits:
            self._judge(chunk, watch)
        return watch.lane(None, "text") if type(chunk) is str and self._read is read else None

    def flush(self, lane: Lane, watch: Watch) -> None:
        watch.flush(lane)
        if watch.hits:
            self._judge("", watch)

    def _judge(self, chunk: Any, watch: Watch) -> None:
        labels = labels_of(chunk)
        labels["metadata"] = {**labels.get("metadata", {}), **self._metadata}
        if error := watch.judge({**labels, **watch.request_labels()}):
            raise error

    def _unreadable(self, chunk: Any, watch: Watch) -> None:
        problem = f"antiloop cannot find the text in a chunk of type {type(chunk).__name__}"
        if self._has_read or self._on_loop == "observe":
            watch.warn(f"{problem}, so such chunks go unchecked. Pass read=<function> to guard() to read them.")
        else:
            # Failing on the first chunk shows the mistake in development. Later on it would cut healthy work.
            raise TypeError(
                f"{problem}. Pass read=<function> to guard(), stream a graph with stream_mode='messages', "
                "or attach RepetitionCallbackHandler, which sees the model's own tokens."
            )

    def conclude(self, error: BaseException, watch: Watch) -> None:
        """Raise what ended the stream, unless it is a loop, seen by this guard or one within, that stops quietly."""
        if watch.hidden_cut and isinstance(error, Exception) and _is_caused_by(error, watch.hidden_cut):
            error = watch.hidden_cut  # It was raised under the SDK, which may have dressed it as its own.
        if not isinstance(error, RepetitionError):
            raise error
        self.event = error.event
        if self._on_loop != "stop":
            raise error


def _is_caused_by(error: BaseException | None, cause: BaseException) -> bool:
    for _ in range(_MAX_CAUSES):
        if error is None or error is cause:
            break
        error = error.__cause__ or error.__context__
    return error is cause


def _adapt(read_chunk: ReadChunk) -> Callable[[Any, Sink], bool]:
    def read_own(chunk: Any, sink: Sink) -> bool:
        if isinstance(chunk, RepetitionDetected):
            return read(chunk, sink)
        found = read_chunk(chunk)
        if not isinstance(found, str | Mapping | None):
            raise TypeError(f"read must return a str, a dict of channels or None, not {type(found).__name__}")
        channels: Mapping[Channel, str | None] = {"text": found} if isinstance(found, str | None) else found
        for channel, text in channels.items():
            check_choice("A channel returned by read", channel, *get_args(Channel))
            if text:
                sink.add(None, channel, text)
        return True

    return read_own


class PassThrough(Checker):
    """For a stream that a callback already watches, and that needs only a guard's closing."""

    def __init__(self) -> None:
        super().__init__(None)

    def start(self, stream: object, parent: Scope | None) -> Watch:
        return Watch(None, parent, counted=False)

    def check(self, chunk: Any, watch: Watch) -> None:
        pass
