"""The detection state of one model call that a callback watches."""

import asyncio
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult

from antiloop._service.scope import Labels, Scope, current_scope, enclosing_scope
from antiloop._service.service import DetectorService
from antiloop._service.watch import Watch
from antiloop._streams.guard import LOSES_CANCELLATION
from antiloop._streams.readers.content import read_content
from antiloop._streams.readers.langchain import labels_of_metadata, read_message
from antiloop._streams.wire.capture import Release, capture_async, capture_sync
from antiloop._streams.wire.model_calls import ModelCall
from antiloop.langchain._announce import announcer
from antiloop.langchain._models import sampling_of
from antiloop.langchain._streaming import ask_for_tokens, restore_usage


class RunWatch(Watch):
    """A callback cannot wrap its call, so this becomes the current scope at the start and is never unset."""

    lingers = True

    def __init__(self, service: DetectorService | None, run_id: UUID, metadata: dict[str, Any], *, cuts: bool) -> None:
        other = current_scope.get()
        twin = other if isinstance(other, RunWatch) and other.run_id == run_id else None
        parent: Scope | None = twin or enclosing_scope()
        super().__init__(service, parent, cuts=cuts)
        if twin:
            self.reports = twin.shared_reports()
        self.run_id: UUID = run_id
        self.message_id: str | None = None
        self.uses_events = False
        """Version 3 streams repeat each token as an event, and only the events are complete."""
        self.starting = True
        self.caller: asyncio.Task[Any] | None = None
        self._cancels = 0
        self._metadata = metadata
        self._call: ModelCall | None = None
        self._forced = False
        self._release: Release | None = None
        current_scope.set(self)

    def attach(self, manager: BaseCallbackManager | None, call: ModelCall | None, params: dict[str, Any]) -> None:
        self._call = call
        if manager:
            self.announce = announcer(manager, self.run_id)
            self._forced = bool(call and ask_for_tokens(call, manager, params))
        if call is None or call.is_async:
            self._release = capture_async()
        elif client := call.sync_http_client():
            self._release = capture_sync(client)
        if LOSES_CANCELLATION and call and call.is_async:
            waiting = (scope.awaited_by for scope in self.outwards())
            if task := asyncio.current_task() if call.method == "agenerate" else next(filter(None, waiting), None):
                self.caller, self._cancels = task, task.cancelling()

    def take_response(self) -> bool:
        taken = self.starting
        self.started()
        return taken

    def started(self) -> None:
        """The call has its response, or has no need of one."""
        self.starting = False
        release, self._release = self._release, None
        if release:
            release()

    def check_caller(self) -> None:
        """Deliver a cancellation that the model's read has dropped."""
        if self.caller and self.caller.cancelling() > self._cancels:
            raise asyncio.CancelledError

    def labels(self) -> Labels:
        labels = {**super().labels(), **labels_of_metadata(self._metadata)}
        if self._call:
            labels["sampling"] = sampling_of(self._call.model, self._call.kwargs)
        return {**labels, "run_id": self.run_id, "message_id": self.message_id or f"lc_run--{self.run_id}"}

    def read_result(self, result: LLMResult) -> None:
        """Check whatever did not come as tokens."""
        streamed = self.channels(None)
        generations = [generation for choices in result.generations for generation in choices]
        for index, generation in enumerate(generations):
            message = getattr(generation, "message", None)
            if isinstance(message, AIMessage) and self._forced and self._call:
                restore_usage(self._call, message)
            if streamed:
                continue
            if message is None:
                read_content(generation.text, self, index)
            else:
                read_message(message, self, index)
            if self.hits:
                self.message_id = getattr(message, "id", None)
                return

    def close(self) -> None:
        self.started()
        self._call, self.caller, self._metadata = None, None, {}
        super().close()
