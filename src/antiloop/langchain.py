"""A callback, a retry wrapper and agent middleware for LangChain and LangGraph."""

from typing import TYPE_CHECKING, Any

from antiloop._drivers.langchain.callback import RepetitionCallbackHandler
from antiloop._drivers.langchain.sampling import with_sampling
from antiloop._drivers.langchain.wrapper import with_loop_retry
from antiloop._errors import needs_extra

if TYPE_CHECKING:
    from antiloop._drivers.langchain.middleware import RepetitionMiddleware

__all__ = ["RepetitionCallbackHandler", "RepetitionMiddleware", "with_loop_retry", "with_sampling"]


def __getattr__(name: str) -> Any:
    if name != "RepetitionMiddleware":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("langchain", name):
        from antiloop._drivers.langchain.middleware import RepetitionMiddleware
    return RepetitionMiddleware
