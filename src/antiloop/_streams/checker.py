"""What a guard does with each chunk, for sync and async streams alike."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from antiloop._detection.policy import Channel
from antiloop._service.arguments import check_choice, check_type
from antiloop._service.error import RepetitionError
from antiloop._service.event import RepetitionDetected
from antiloop._service.scope import Labels, Scope, enclosing_scope
from antiloop._service.service import DetectorService
from antiloop._service.watch import Watch
from antiloop._streams.readers import Sink, labels_of, read

OnLoop = Literal["raise", "stop", "observe"]
ReadChunk = Callable[[Any], str | Mapping[Channel, str | None] | None]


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
        self.read: Callable[[Any, Sink], bool] = _adapt(read_chunk) if read_chunk else read
        self.event: RepetitionDetected | None = None

    def start(self, parent: Scope | None = None) -> Watch:
        watch = Watch(
            self._service, parent or enclosing_scope(), cuts=self._on_loop != "observe", describe=self._describe
        )
        watch.event_listener = self._note
        return watch

    def _describe(self) -> Labels:
        return {"metadata": self._metadata}

    def _note(self, event: RepetitionDetected) -> None:
        self.event = event

    def check(self, chunk: Any, watch: Watch) -> None:
        """Raises if the stream is to be cut."""
        if self.read(chunk, watch):
            self._has_read = True
        else:
            self._unreadable(chunk, watch)
        if watch.hits:
            self.judge(chunk, watch)

    def judge(self, chunk: Any, watch: Watch) -> None:
        labels = labels_of(chunk)
        labels["metadata"] = {**labels.get("metadata", {}), **self._metadata}
        if error := watch.judge(labels):
            raise error

    def _unreadable(self, chunk: Any, watch: Watch) -> None:
        problem = f"antiloop cannot find the text in a chunk of type {type(chunk).__name__}"
        if self._has_read or watch.channels(None):
            watch.warn(f"{problem}, so such chunks go unchecked. Pass read=<function> to guard() to read them.")
        else:
            # Failing on the first chunk shows the mistake in development. Later on it would cut healthy work.
            raise TypeError(
                f"{problem}. Pass read=<function> to guard(), stream a graph with stream_mode='messages', "
                "or attach RepetitionCallbackHandler, which sees the model's own tokens."
            )

    def swallows(self, error: BaseException) -> bool:
        """Whether `error`, from this guard or one within it, ends the stream quietly."""
        if isinstance(error, RepetitionError):
            self.event = error.event
        return isinstance(error, RepetitionError) and self._on_loop == "stop"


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

    def start(self, parent: Scope | None = None) -> Watch:
        return Watch(None, parent, counted=False)

    def check(self, chunk: Any, watch: Watch) -> None:
        pass
