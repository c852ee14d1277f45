"""Putting an event on LangGraph's custom stream and into `astream_events`."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackManager, CallbackManager

from antiloop._service.event import RepetitionDetected
from antiloop._service.report import Announce


def announcer(manager: BaseCallbackManager, run_id: UUID | None = None) -> Announce:
    """Sends events as plain data to whoever streams the run that `manager` belongs to."""
    context = copy_context()
    # dispatch_custom_event() refuses a bare model call, which has no parent run.
    owner = manager.parent_run_id or run_id
    handlers: Sequence[Any] = manager.handlers
    tags, metadata = manager.tags, manager.metadata

    def announce(event: RepetitionDetected) -> None:
        context.copy().run(_write_to_graph, event.model_dump(mode="json"))
        if owner:
            sender = CallbackManager(list(handlers), tags=tags, metadata=metadata)
            sender.on_custom_event(event.type, event.model_dump(mode="json"), run_id=owner)

    return announce


def _write_to_graph(data: dict[str, Any]) -> None:
    if graph_config := sys.modules.get("langgraph.config"):
        with suppress(RuntimeError, KeyError):  # Either means that this is not a graph's node.
            graph_config.get_stream_writer()(data)
