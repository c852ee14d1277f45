"""Every use of the private names of LangChain and its providers' packages.

LangChain tells a callback neither which model is being called nor with which arguments, and tells an HTTP client
nothing at all. Both are read from the stack, where LangChain's own frames hold them.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackManager, BaseCallbackManager, BaseRunManager
from langchain_core.language_models import BaseChatModel, BaseLanguageModel, GenericFakeChatModel, chat_models
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from antiloop._drivers.internals import frames, http_client_of

_MAX_DEPTH = 16
_ASYNC_CLIENTS = ("root_async_client", "_async_client", "async_client")
_SYNC_CLIENTS = ("root_client", "_client", "client")
_NETWORK_PACKAGES = frozenset({"botocore", "litellm", "requests", "aiohttp", "grpc", "google", "huggingface_hub"})
_RUNS_A_MODEL = frozenset(
    {"_generate_with_cache", "_agenerate_with_cache", "stream", "astream", "_iter_v2_events", "_aiter_v2_events"}
    | {"_generate", "_agenerate"}
)


@dataclass(frozen=True)
class Invocation:
    """A call of a model's method, which may hold several prompts."""

    manager: BaseCallbackManager
    model: Any
    method: str
    kwargs: Mapping[str, Any]
    config: RunnableConfig

    @property
    def is_async(self) -> bool:
        return isinstance(self.manager, AsyncCallbackManager)


def find_invocation() -> Invocation | None:
    """The call on whose behalf the running `on_chat_model_start` or `on_llm_start` was called."""
    manager = caller = None
    config = var_child_runnable_config.get() or {}
    for frame in islice(frames(), _MAX_DEPTH):
        name = frame.f_code.co_name
        if manager is None:
            if name in ("on_chat_model_start", "on_llm_start"):
                owner = frame.f_locals.get("self")
                manager = owner if isinstance(owner, BaseCallbackManager) else None
        elif isinstance((local := frame.f_locals).get("self"), BaseLanguageModel):
            caller = caller or (local["self"], name, local.get("kwargs", {}))
            if "config" in local:
                own = local["config"] or config
                config = (
                    own[0] if isinstance(own, list) else own
                )  # A completion model's `batch` has one for each prompt.
                break
        elif caller:
            break
    return Invocation(manager, *caller, config) if manager and caller else None


def run_on_stack() -> UUID | None:
    """The id of the innermost model run that the running code is part of."""
    for local in (frame.f_locals for frame in frames() if frame.f_code.co_name in _RUNS_A_MODEL):
        if isinstance(local.get("self"), BaseLanguageModel) and isinstance(
            manager := local.get("run_manager"), BaseRunManager
        ):
            return manager.run_id
    return None


def is_in_graph_node() -> bool:
    """Whether the running code was called by a node of a sync graph, as against a thread that a node has started."""
    return any(frame.f_globals.get("__name__") == "langgraph.pregel._retry" for frame in frames())


def idle_clocks(handlers: Iterable[Any]) -> list[Callable[[], None]]:
    """For each idle timeout of a LangGraph node around a call, the function that says that the call is not idle."""
    return [handler.on_text for handler in handlers if type(handler).__module__ == "langgraph.pregel._retry"]


def agent_config() -> RunnableConfig | None:
    """The config that `create_agent` is about to give its graph, if it is the caller."""
    caller = next(islice(frames(), 1, None), None)
    while caller and caller.f_code.co_name == "<listcomp>":
        caller = caller.f_back
    return caller.f_locals.get("config") if caller and caller.f_code.co_name == "create_agent" else None


def _google_client(model: Any) -> Any:
    return getattr(vars(model).get("client"), "_api_client", None)


def aiohttp_arguments(model: Any) -> dict[str, Any] | None:
    """What google-genai passes to each async request, if it makes them with an aiohttp that takes middleware."""
    api = _google_client(model)
    if not (hasattr(api, "_use_aiohttp") and api._use_aiohttp()):
        return None
    takes_middleware = hasattr(sys.modules.get("aiohttp"), "ClientMiddlewareType")
    return getattr(api, "_async_client_session_request_args", None) if takes_middleware else None


def http_client(model: Any, *, is_async: bool) -> Any:
    """The httpx client through which a model's call goes out. None if it has none."""
    if (api := _google_client(model)) is not None and hasattr(api, "_httpx_client"):
        client = api._async_httpx_client if is_async else api._httpx_client
        return client._client_for_running_loop() if getattr(client, "_per_loop", False) else client
    # A model without an async client makes its async calls on a thread.
    names = (*_ASYNC_CLIENTS, *_SYNC_CLIENTS) if is_async else _SYNC_CLIENTS
    return next(filter(None, (http_client_of(holder) for holder in _attributes(model, names))), None)


def gains_from_streaming(model: Any) -> bool:
    """Whether a model without an httpx client should be asked to stream an answer that its caller wants whole."""
    # LangChain's stand-in for tests splits up an answer that is already complete, and drops its tool calls and usage.
    if type(model)._stream is GenericFakeChatModel._stream:
        return False
    if any(isinstance(part, Runnable) for part in vars(model).values()):
        return False  # It passes the call on to another model, whose stream may lack what its whole answer has.
    kinds = (
        getattr(holder, "__name__", None) or type(holder).__module__ for holder in _attributes(model, _SYNC_CLIENTS)
    )
    return not any(str(kind).partition(".")[0] in _NETWORK_PACKAGES for kind in kinds)


def _attributes(model: Any, names: tuple[str, ...]) -> Iterator[Any]:
    return (getattr(model, name, None) for name in names)


def streams(invocation: Invocation) -> bool:
    model, manager = invocation.model, invocation.manager
    return bool(model._should_stream(async_api=invocation.is_async, run_manager=manager, **invocation.kwargs))


def forbids_streaming(model: Any, kwargs: Mapping[str, Any]) -> bool:
    if vars(model).get("stream_usage") is False and "stream_usage" in model.model_fields_set:
        return True  # The stream would lack the usage that the whole response has.
    return isinstance(model, BaseChatModel) and not model._should_stream(async_api=True, **{"stream": True, **kwargs})


def keeps_servers_ids() -> bool:
    """Whether every chunk of a message is named as the provider named the first, as newer releases do."""
    return hasattr(chat_models, "_provider_message_id")


def uses_responses_api(model: Any, kwargs: Mapping[str, Any]) -> bool:
    return bool(model._use_responses_api({**kwargs, **model.model_kwargs}))


def ollama_options(model: Any, given: Any) -> Mapping[str, Any]:
    return model._chat_params([], options=given)["options"]  # type: ignore[no-any-return]


def gemini_drops_temperature(model: Any) -> bool:
    """The Gemini package drops the temperature of some models whose profile says that they take one."""
    package = sys.modules.get("langchain_google_genai.chat_models")
    is_fixed = getattr(package, "_uses_fixed_sampling_and_disallows_prefill", None)
    served_by = getattr(package, "_serving_model", lambda name, **_: name)
    return bool(is_fixed and is_fixed(served_by(model.model, use_vertexai=getattr(model, "_use_vertexai", False))))


def forget_cache_key(model: BaseChatModel) -> None:
    """The key is built from a cached property, so a changed copy would get the original's answers."""
    vars(model).pop("_serialized", None)


def selects_model(runnable: Any) -> bool:
    """Whether this is what `init_chat_model` returns when each call's config has a say in the model."""
    return type(runnable).__name__ == "_ConfigurableModel"


def selected_model(runnable: Any, config: RunnableConfig) -> Any:
    return runnable._model(config)
