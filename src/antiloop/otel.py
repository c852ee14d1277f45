"""Span events and metrics for OpenTelemetry."""

from collections.abc import Callable
from importlib.metadata import version

from antiloop._core.events import RepetitionDetected, unit_of
from antiloop._core.service import DetectorService, Total
from antiloop._errors import needs_extra

with needs_extra("otel", "antiloop.otel"):
    from opentelemetry import metrics, trace

__all__ = ["instrument"]

_EVENT_NAME = "antiloop.repetition_detected"
_CHARACTER_BUCKETS = [2.0**power for power in range(7, 21)]
_PROVIDER_NAMES = {"openai": "openai", "openai-responses": "openai", "anthropic": "anthropic", "gemini": "gcp.gemini"}

_Attributes = dict[str, str | int | float | bool]


def instrument(
    service: DetectorService,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    include_sample: bool = False,
) -> Callable[[], None]:
    """Record the service's streams, loops and retries. Returns a function that stops recording.

    Generated text is exported only with `include_sample`, and then only the event's sample, on the span event.
    """
    if not isinstance(service, DetectorService):
        raise TypeError(f"service must be a DetectorService, not {type(service).__name__}")
    release = version("antiloop")
    tracer = trace.get_tracer("antiloop", release, tracer_provider)
    meter = metrics.get_meter("antiloop", release, meter_provider)
    streams = meter.create_counter("antiloop.streams", "{stream}", "Streams watched")
    loops = meter.create_counter("antiloop.loops", "{loop}", "Loops detected")
    retries = meter.create_counter("antiloop.retries", "{attempt}", "Attempts made after a loop")
    outcomes = meter.create_counter("antiloop.retry.outcomes", "{call}", "Calls that looped, by how their ladder ended")
    characters = meter.create_histogram(
        "antiloop.loop.characters",
        "{character}",
        "Characters generated before the cut",
        explicit_bucket_boundaries_advisory=_CHARACTER_BUCKETS,
    )

    def on_count(total: Total) -> None:
        if total == "streams":
            streams.add(1)
        elif total == "retries":
            retries.add(1)
        elif total in ("recovered", "exhausted"):
            outcomes.add(1, {"antiloop.retry.outcome": total})

    def on_event(event: RepetitionDetected) -> None:
        dimensions = _dimensions(event)
        loops.add(1, dimensions)
        if unit_of(event.kind, event.channel) == "character":
            characters.record(event.detected_at, dimensions)
        attributes = dimensions | _details(event, include_sample)
        if (span := trace.get_current_span()).is_recording():
            span.add_event(_EVENT_NAME, attributes)
        else:
            with tracer.start_as_current_span("antiloop.loop") as span:
                span.add_event(_EVENT_NAME, attributes)

    unsubscribe = service.subscribe(on_event)
    service._counters.add(on_count)

    def stop() -> None:
        unsubscribe()
        service._counters.discard(on_count)

    return stop


def _dimensions(event: RepetitionDetected) -> _Attributes:
    """Attributes with few enough values for a metric."""
    return _known(
        {
            "gen_ai.provider.name": _PROVIDER_NAMES.get(event.sampling.provider),
            "gen_ai.request.model": event.model,
            "gen_ai.agent.name": event.agent,
            "antiloop.kind": event.kind,
            "antiloop.channel": event.channel,
            "antiloop.action": event.action,
        }
    )


def _details(event: RepetitionDetected, include_sample: bool) -> _Attributes:
    own = ("onset", "detected_at", "period", "repeats", "attempt", "will_retry", "kept", "stream_id", "run_id", "node")
    return _known(
        {
            "gen_ai.conversation.id": event.thread_id,
            "gen_ai.response.id": event.message_id,
            "gen_ai.tool.name": event.tool,
            "gen_ai.request.temperature": event.sampling.temperature,
            "antiloop.sample": event.sample if include_sample else None,
            **{f"antiloop.{name}": getattr(event, name) for name in own},
        }
    )


def _known(attributes: dict[str, str | int | float | bool | None]) -> _Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
