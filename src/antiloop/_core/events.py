"""The record of one loop, and the error that carries it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from langchain_core.exceptions import ModelError
from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator, model_serializer

from antiloop._core.sampling import Sampling
from antiloop._detection.policy import ChannelName

_METADATA_DEPTH = 8

Action = Literal["observed", "cut", "warned", "retried"]


class Usage(BaseModel):
    """The tokens of an attempt that was cut. Servers report none for it, so they are estimated from its text."""

    model_config = ConfigDict(frozen=True)

    input_tokens: int = 0
    output_tokens: int = 0
    estimated: Literal[True] = True


class RepetitionDetected(BaseModel):
    """A model repeated itself. `model_dump(mode="json")` gives plain data, and `model_validate` takes it back."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    type: Literal["repetition_detected"] = "repetition_detected"
    """Tells this event from others on a shared stream."""
    version: Literal[1] = 1
    """The format version."""
    timestamp: datetime = Field(default_factory=lambda: datetime.now(UTC))
    """When the loop was detected."""

    kind: str
    """What happened, such as `exact_repeat`."""
    onset: int
    """Where the first copy starts: in characters, or in steps on the `steps` channel."""
    detected_at: int
    """How much had arrived when the loop was certain."""
    period: int
    """The length of one copy."""
    repeats: int
    """Copies seen, the first included."""
    reason: str = ""
    """Which rule or signals decided it."""
    sample: str = Field(repr=False)
    """The repeating part, at most 400 characters. The only generated text in the event."""
    channel: Literal[ChannelName, "steps"]
    """Where the loop was. `steps` is an agent's sequence of tool calls."""

    stream_id: str
    """The guarded stream."""
    run_id: str | None = None
    """LangChain's id of the model call."""
    message_id: str | None = None
    """The message to discard, for a consumer that has shown part of it. `None` if the answer goes on seamlessly."""
    model: str | None = None
    """The model's name."""
    agent: str | None = None
    """The name of the innermost agent."""
    node: str | None = None
    """The innermost graph node."""
    path: tuple[str, ...] = ()
    """The graph nodes from the outermost down to `node`."""
    thread_id: str | None = None
    """LangGraph's thread."""
    tool: str | None = None
    """The tool whose arguments or calls looped."""
    metadata: dict[str, JsonValue] = Field(default_factory=dict, repr=False)
    """The caller's own metadata. A value that is not plain data is replaced by the name of its type."""

    action: Action | None = None
    """What was done about the loop. `None` only in events that release 0.1 stored."""
    kept: int = 0
    """How many characters of the channel the next attempt goes on from."""
    usage: Usage | None = None
    """What the attempt cost, if it was cut."""
    attempt: int = 1
    """Which attempt looped, counting from 1."""
    will_retry: bool = False
    """Whether antiloop tries again by itself."""
    sampling: Sampling = Sampling(provider="unknown")
    """The settings of the attempt that looped, as far as they are known."""
    suggested: Sampling | None = None
    """The settings for the next attempt. `None` on the `steps` channel."""

    @field_validator("sample", "run_id", "message_id", "model", "agent", "node", "thread_id", "tool", mode="before")
    @classmethod
    def _text(cls, value: object) -> str | None:
        return None if value is None else _encodable(str(value))

    @model_serializer(mode="wrap")
    def _as_stored(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """An event from before there were actions does not know these, and must not seem to when it is saved again."""
        unknown = {"action", "kept", "usage", "reason"} - self.model_fields_set if self.action is None else ()
        return {name: value for name, value in dump(self).items() if name not in unknown}

    @field_validator("metadata", mode="before")
    @classmethod
    def _data(cls, value: object) -> object:
        return _plain(value, _METADATA_DEPTH)


def _encodable(text: str) -> str:
    """Lone surrogates occur in model output, and JSON encoders refuse them."""
    return text.encode(errors="replace").decode()


def _plain(value: Any, depth: int) -> JsonValue:
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return value if value - value == 0 else str(value)
    if depth and isinstance(value, Mapping):
        return {_encodable(str(key)): _plain(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    # An arbitrary object's str() could hold a secret.
    is_text = isinstance(value, str) or type(value).__module__ in ("uuid", "datetime", "decimal")
    return _encodable(str(value)) if is_text else f"<{type(value).__name__}>"


def unit_of(kind: str, channel: str) -> str:
    """What a loop's positions count."""
    return "step" if channel == "steps" else "call" if kind == "duplicate_calls" else "character"


def summary(event: RepetitionDetected) -> str:
    """One line for logs and errors. Names are escaped, and the tool's is left out because the model wrote it."""
    names = {"model": event.model, "agent": event.agent, "node": event.node, "thread": event.thread_id}
    who = "".join(f" {label}={name!r}" for label, name in names.items() if name)
    unit = unit_of(event.kind, event.channel)
    return (
        f"{event.kind} in {event.channel} after {event.detected_at} {unit}s"
        f" (period={event.period} repeats={event.repeats} attempt={event.attempt}{who})"
    )


@dataclass(frozen=True)
class Attempt:
    """An attempt that was cut."""

    event: RepetitionDetected
    text: str = field(repr=False)
    """All that arrived on the looping channel, including any text that the attempt went on from."""

    @property
    def clean_text(self) -> str:
        """`text` up to the end of the first copy."""
        return self.text[: self.event.onset + self.event.period]


def total_usage(attempts: Iterable[Attempt]) -> Usage:
    usages = [attempt.event.usage for attempt in attempts if attempt.event.usage]
    return Usage(
        input_tokens=sum(usage.input_tokens for usage in usages),
        output_tokens=sum(usage.output_tokens for usage in usages),
    )


RECOVERY_KEY = "antiloop"
"""Where a recovered answer says so: in a response's JSON, and in a LangChain message's `response_metadata`."""


def recovery_note(attempts: list[Attempt]) -> dict[str, Any]:
    return {
        "recovered": True,
        "attempts": len(attempts) + 1,
        "kept": attempts[-1].event.kept,
        "cut_usage": total_usage(attempts).model_dump(),
    }


# LangChain's retry middleware passes a ModelError on, and LangGraph's RetryPolicy a RuntimeError.
class RepetitionError(ModelError, RuntimeError):
    """A generation was cut because it looped."""

    def __init__(
        self, event: RepetitionDetected, partial: str = "", earlier: Iterable[Attempt] = (), exhausted: bool = False
    ) -> None:
        super().__init__(f"The model repeated itself: {summary(event)}")
        self.event = event
        self.partial = partial
        """All that arrived on the looping channel, up to its first 1,000,000 characters."""
        self.attempts = (*earlier, Attempt(event, partial))
        """Every attempt that was cut, this one last."""
        self.exhausted = exhausted
        """Whether a ladder has given up on this call, so that ladders around it do not multiply the attempts."""

    @property
    def clean_text(self) -> str:
        """`partial` up to the end of the first copy."""
        return self.attempts[-1].clean_text

    def __reduce__(self) -> tuple[Any, ...]:
        return RepetitionError, (self.event, self.partial, self.attempts[:-1], self.exhausted)
