"""A callback, a retry wrapper and agent middleware for LangChain and LangGraph."""

from typing import TYPE_CHECKING, Any

from antiloop._extras import needs_extra
from antiloop.langchain._callback import RepetitionCallbackHandler
from antiloop.langchain._retrying import with_loop_retry
from antiloop.langchain._with_sampling import with_sampling

if TYPE_CHECKING:
    from antiloop.langchain._middleware import RepetitionMiddleware

__all__ = ["RepetitionCallbackHandler", "RepetitionMiddleware", "with_loop_retry", "with_sampling"]


def __getattr__(name: str) -> Any:
    if name != "RepetitionMiddleware":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("langchain", name):
        from antiloop.langchain._middleware import RepetitionMiddleware
    return RepetitionMiddleware
