"""Ending a stream so that its server stops."""

import asyncio
import inspect
from typing import Any

import anyio

from antiloop._service.log import log_fault, logger
from antiloop._service.scope import CLOSE_SECONDS, Scope
from antiloop._streams.wire.tap import ResponseSevered

# LangGraph's version 3 handle has only abort(), Anthropic's stream only close(), Ollama's only aclose().
_ASYNC_CLOSERS = ("abort", "aclose", "close")


async def close_async(scope: Scope | None, *streams: Any) -> None:
    """Close the streams and the scope's responses, even while being cancelled. Never raises an error of its own."""
    if scope:
        scope.sever()
    try:
        await _close_shielded(scope, streams)
    except asyncio.CancelledError:
        # anyio's shield does not hold against task.cancel(), which has now been delivered.
        await _close_shielded(scope, streams)
        raise


async def _close_shielded(scope: Scope | None, streams: tuple[Any, ...]) -> None:
    with anyio.CancelScope(shield=True):
        with anyio.move_on_after(CLOSE_SECONDS) as timeout:
            for close in _closers(streams, _ASYNC_CLOSERS):
                try:
                    if inspect.isawaitable(closing := close()):
                        await closing
                except Exception as error:
                    log_fault("Closing a stream", error)
        if timeout.cancelled_caught:
            logger.error("Closing a stream took over %g s and was given up", CLOSE_SECONDS)
        if scope:
            await scope.settle()


def close_sync(scope: Scope | None, *streams: Any) -> None:
    if scope:
        scope.sever()
    for close in _closers(streams, ("abort", "close")):
        try:
            close()
        except ResponseSevered:
            pass
        except Exception as error:
            log_fault("Closing a stream", error)


def _closers(streams: tuple[Any, ...], names: tuple[str, ...]) -> list[Any]:
    """On the SDKs, closing a stream's iterator leaves its socket open, so callers give both."""
    distinct = {id(stream): stream for stream in streams}.values()
    found = (next(filter(callable, (getattr(stream, name, None) for name in names)), None) for stream in distinct)
    return [close for close in found if close]
