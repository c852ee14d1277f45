"""The guard as a LangChain callback."""

import logging
import weakref
from typing import Any, Literal
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs

from antiloop._service.arguments import check_choice, check_type
from antiloop._service.log import log_fault
from antiloop._service.service import DetectorService
from antiloop._streams.readers.content import read_content
from antiloop._streams.readers.langchain import read_message, read_protocol_event
from antiloop._streams.wire.model_calls import find_call
from antiloop.langchain._run_watch import RunWatch


class RepetitionCallbackHandler(BaseCallbackHandler):
    """Cuts any model call that loops, by raising `RepetitionError` from it. One handler serves any number of calls.

    Args:
        service: The policy and the listeners.
        on_loop: `"raise"`, or only `"observe"`.
    """

    # LangChain drops the errors of an async handler in a sync call, and sends a sync one to a thread unless inline.
    raise_error = True
    run_inline = True
    ignore_chain = True
    ignore_agent = True
    ignore_retriever = True
    ignore_custom_event = True
    ignore_llm = False

    def __init__(
        self, *, service: DetectorService | None = None, on_loop: Literal["raise", "observe"] = "raise"
    ) -> None:
        check_choice("on_loop", on_loop, "raise", "observe")
        self._service = check_type("service", service, DetectorService)
        self._cuts = on_loop == "raise"
        self._watches: dict[int, RunWatch] = {}
        logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_not_our_cut)

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[Any],
        *,
        run_id: UUID,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        watch = self._watches[run_id.int] = RunWatch(self._service, run_id, metadata or {}, cuts=self._cuts)
        try:
            manager, call = find_call()
            if call:
                # A call that fails in another handler, or is cancelled before its request, gets no closing callback.
                weakref.finalize(manager, self._forget, run_id).atexit = False
            watch.attach(manager, call, kwargs.get("invocation_params") or {})
        except Exception as error:  # The call is still checked, at worst only once it is complete.
            log_fault("Preparing a model call", error)

    def on_llm_start(self, serialized: dict[str, Any], prompts: list[str], *, run_id: UUID, **kwargs: Any) -> None:
        self.on_chat_model_start(serialized, prompts, run_id=run_id, **kwargs)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **kwargs: Any) -> None:
        watch = self._watches.get(run_id.int)
        if watch is None or watch.uses_events:
            return
        if (message := getattr(chunk, "message", None)) is None:
            read_content(token, watch, None)
        else:
            watch.message_id = message.id
            read_message(message, watch, None)
        if watch.hits or watch.starting or (watch.caller and watch.caller.cancelling()):
            self._judge(watch)

    def on_stream_event(self, event: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if (watch := self._watches.get(run_id.int)) is None:
            return
        if not watch.uses_events:
            watch.uses_events = True
            watch.restart()
        if event["event"] == "message-start":
            watch.message_id = event.get("id") or event.get("message_id")
        read_protocol_event(event, watch, None)
        self._judge(watch)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if (watch := self._watches.get(run_id.int)) is None:
            return
        try:
            watch.read_result(response)
            if error := watch.judge():
                raise error
        finally:
            self._forget(run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if watch := self._watches.get(run_id.int):
            watch.sever()
            self._forget(run_id)

    def _judge(self, watch: RunWatch) -> None:
        if watch.starting:
            watch.started()
        watch.check_caller()
        if watch.hits and (error := watch.judge()):
            self.on_llm_error(error, run_id=watch.run_id)
            raise error

    def _forget(self, run_id: UUID) -> None:
        if watch := self._watches.pop(run_id.int, None):
            watch.close()


def with_handler(config: RunnableConfig | None, handler: RepetitionCallbackHandler) -> RunnableConfig:
    """Passing `callbacks` alone would displace the inherited handlers, and with them the user's token stream."""
    return merge_configs(ensure_config(config), {"callbacks": [handler]})


def _is_not_our_cut(record: logging.LogRecord) -> bool:
    """LangChain logs every error from a handler as a fault. A cut already has its own line."""
    args = record.args
    return not (
        isinstance(args, tuple)
        and args[:1] == (RepetitionCallbackHandler.__name__,)
        and str(args[-1]).startswith("RepetitionError(")
    )
