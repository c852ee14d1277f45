"""The exception that a cut raises."""

from typing import Any

from langchain_core.exceptions import ModelError

from antiloop._service.event import RepetitionDetected, summary


# LangChain's retry middleware passes a ModelError on, and LangGraph's RetryPolicy a RuntimeError.
class RepetitionError(ModelError, RuntimeError):
    """A generation was cut because it looped."""

    def __init__(self, event: RepetitionDetected, partial: str = "") -> None:
        super().__init__(f"The model repeated itself: {summary(event)}")
        self.event = event
        self.partial = partial
        """All that arrived on the looping channel, up to its first 1,000,000 characters."""
        self._ladder: object = None
        """The ladder that has dealt with this loop, so that ladders around it do not multiply the attempts."""

    @property
    def clean_text(self) -> str:
        """`partial` up to the end of the first copy."""
        return self.partial[: self.event.onset + self.event.period]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.event, self.partial)
