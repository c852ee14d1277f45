"""The error for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{feature} needs the '{extra}' extra. Install it with: pip install \"antiloop[{extra}]\""
        raise ModuleNotFoundError(message, name=error.name) from error
