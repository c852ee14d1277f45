"""The guard as a LangChain callback.

A handler holds only settings. When a model call starts, all of antiloop's handlers on it give way to one `_Runs`,
which follows that call for all of them and lives no longer than it.
"""

import logging
import weakref
from typing import Any, Literal, cast
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tracers.context import register_configure_hook

from antiloop._core.events import RepetitionError
from antiloop._core.scope import Scope, checked_scope, current_scope, open_scopes
from antiloop._core.service import DetectorService, await_listeners, wait_for_listeners
from antiloop._drivers.langchain.internals import Invocation, find_invocation
from antiloop._drivers.langchain.runs import Run, policy_in
from antiloop._errors import log_fault


class _Runs(BaseCallbackHandler):
    """Follows the runs of one invocation, of which `generate` has one for each prompt."""

    # LangChain drops the errors of an async handler in a sync call, and sends a sync one to a thread unless inline.
    raise_error = run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = True
    ignore_llm = False

    def __init__(self, scopes: list[Scope]) -> None:
        self.scopes = scopes
        self._runs: dict[UUID, Run] = {}

    def on_chat_model_start(self, serialized: Any, messages: list[Any], *, run_id: UUID, **kwargs: Any) -> None:
        self._start(find_invocation(), run_id, messages[0], kwargs)

    def on_llm_start(self, serialized: Any, prompts: list[str], *, run_id: UUID, **kwargs: Any) -> None:
        self._start(find_invocation(), run_id, prompts, kwargs)

    def _start(self, invocation: Invocation | None, run_id: UUID, prompt: Any, details: dict[str, Any]) -> None:
        if run_id in self._runs:
            return
        policy = policy_in(invocation.config if invocation else ensure_config())
        run = self._runs[run_id] = Run(run_id, [*self.scopes, *open_scopes()], prompt, details.get("metadata") or {})
        run.origin.policy = policy
        if invocation is None:
            return
        try:
            run.attach(invocation, details.get("invocation_params") or {}, is_asked_for=bool(self.scopes))
        except Exception as error:  # The call is still checked, at worst only once it is complete.
            log_fault("Preparing a model call", error)
        if invocation.method.endswith(("generate", "stream")):
            # A call that fails in another handler, or whose stream is dropped, gets no closing callback.
            weakref.finalize(invocation.manager, self._release, run_id).atexit = False
            if details.get("batch_size") == 1:
                run.on_wire = _StandAside(self, invocation.manager.handlers)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **kwargs: Any) -> None:
        if run := self._runs.get(run_id):
            run.read_token(token, chunk)

    def on_stream_event(self, event: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if run := self._runs.get(run_id):
            run.read_event(event)

    def _end(self, run: Run, outcome: LLMResult | BaseException) -> None:
        if not isinstance(outcome, LLMResult):
            run.fail(outcome)
            return
        try:
            run.succeed([generation for choices in outcome.generations for generation in choices])
        except RepetitionError as error:
            run.fail(error)
            raise

    def on_llm_end(self, response: Any, *, run_id: UUID, **kwargs: Any) -> Any:
        if run := self._runs.get(run_id):
            try:
                self._end(run, response)
            finally:
                self._release(run_id)
                wait_for_listeners(run.origin.take_news())

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> Any:
        _Runs.on_llm_end(self, error, run_id=run_id)

    def _release(self, run_id: UUID) -> None:
        if run := self._runs.pop(run_id, None):
            run.release()


class _AsyncRuns(_Runs):
    """Tokens stay with the sync method, since a model without async code reports them from a thread."""

    async def on_llm_end(self, response: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if run := self._runs.get(run_id):
            try:
                self._end(run, response)
            finally:
                try:
                    if not isinstance(response, LLMResult):
                        await run.aclose()
                finally:
                    self._release(run_id)
                await await_listeners(run.origin.take_news())

    async def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        await self.on_llm_end(error, run_id=run_id)


class _StandAside:
    """LangChain's dispatch of a token to any handler costs more than all of the guard's own work on it."""

    def __init__(self, handler: _Runs, handlers: list[BaseCallbackHandler]) -> None:
        self._handler, self._handlers = handler, handlers

    def __call__(self, is_reading: bool) -> None:
        others = [handler for handler in self._handlers if handler is not self._handler]
        self._handlers[:] = others if is_reading else [self._handler, *others]


class ScopeHandler(_Runs):
    """Puts the model calls that it is attached to under its scopes."""

    def __init__(self, *scopes: Scope) -> None:
        super().__init__(list(scopes))

    def _start(self, invocation: Invocation | None, run_id: UUID, prompt: Any, details: dict[str, Any]) -> None:
        if invocation is None:  # Something other than a LangChain model reports its run, and this handler follows it.
            super()._start(None, run_id, prompt, details)
            return
        manager = invocation.manager
        runs = next((handler for handler in manager.handlers if type(handler) in (_Runs, _AsyncRuns)), None)
        if runs is None:
            ours = [handler for handler in reversed(manager.handlers) if isinstance(handler, ScopeHandler)]
            scopes = sorted((s for h in ours for s in h.scopes), key=lambda s: not (s.ladder or s.retries))
            runs = (_AsyncRuns if invocation.is_async else _Runs)(scopes)
            # It goes first, so that no other handler sees the token that completes a loop, or an unmarked answer.
            handlers = [runs, *(handler for handler in manager.handlers if not isinstance(handler, ScopeHandler))]
            if invocation.is_async:
                manager.handlers[:] = handlers  # The runs' own managers already share this list.
            else:
                manager.handlers = handlers  # The old list is being iterated over.
        cast(_Runs, runs)._start(invocation, run_id, prompt, details)


class RepetitionCallbackHandler(ScopeHandler):
    """Cuts any model call that loops, by raising `RepetitionError` from it. One handler serves any number of calls.

    Args:
        service: The policy and the listeners.
        on_loop: `"raise"`, or only `"observe"`.
    """

    def __init__(
        self, *, service: DetectorService | None = None, on_loop: Literal["raise", "observe"] = "raise"
    ) -> None:
        super().__init__(checked_scope(service, on_loop))


def with_scope(config: RunnableConfig | None, scope: Scope) -> RunnableConfig:
    """Passing `callbacks` alone would displace the inherited handlers, and with them the user's token stream."""
    scoped = ensure_config(config)  # This copies the callbacks.
    if isinstance(callbacks := scoped.get("callbacks"), BaseCallbackManager):
        callbacks.add_handler(ScopeHandler(scope))
    else:
        scoped["callbacks"] = [*(callbacks or ()), ScopeHandler(scope)]
    return scoped


def _is_not_our_cut(record: logging.LogRecord) -> bool:
    """LangChain logs every error from a handler as a fault. A cut already has its own line."""
    args = record.args
    is_ours = isinstance(args, tuple) and args[:1] in (
        (_Runs.__name__,),
        (_AsyncRuns.__name__,),
        (RepetitionCallbackHandler.__name__,),
    )
    return not (is_ours and str(cast(Any, args)[-1]).startswith(("RepetitionError(", "AbandonedError(")))


class _UnderGuard:
    """Read by LangChain like a context variable: the handler for model calls made while a guard advances its stream."""

    _handler = ScopeHandler()

    def get(self) -> ScopeHandler | None:
        return self._handler if current_scope.get() and any(scope.on_loop for scope in open_scopes()) else None


logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_not_our_cut)
register_configure_hook(cast(Any, _UnderGuard()), inheritable=False)
