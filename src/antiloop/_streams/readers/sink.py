"""Where readers put what they find."""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol

from antiloop._detection.policy import Channel

Fields = Mapping[str, Any]


class Sink(Protocol):
    """`run` tells apart the responses that one stream interleaves."""

    def add(self, run: Hashable, channel: Channel, text: str) -> None:
        """More text or reasoning; never empty."""

    def add_args(self, run: Hashable, index: Hashable, text: str, tool: str | None, call_id: object) -> None:
        """More of a tool call's arguments. The name and id may come only with the first piece."""

    def channels(self, run: Hashable) -> set[Channel]:
        """The channels on which the response has had text."""

    def end(self, run: Hashable) -> None:
        """The response is complete."""

    def restart(self) -> None:
        """What came so far has been discarded, and another attempt follows."""

    def skip(self) -> None:
        """An item was of a known kind that holds no tokens, such as a graph's state."""

    def silence(self) -> None:
        """A chunk was empty, as it is when a framework has dropped the reasoning in it."""


def fields(item: Any) -> Fields:
    """An SDK's object or its JSON, as a mapping. Asking a pydantic model for a missing attribute is slow."""
    if isinstance(item, dict):
        return item
    declared: Fields = item.__dict__
    extra = getattr(item, "__pydantic_extra__", None)
    return {**declared, **extra} if extra else declared
