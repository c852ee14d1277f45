"""Replacing the models inside a chain. Arguments and `bind()` on a chain never reach its model."""

from collections.abc import Callable
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.runnables import Runnable, RunnableBinding, RunnableLambda
from langchain_core.runnables.configurable import DynamicRunnable
from langchain_core.runnables.retry import RunnableRetry
from langchain_core.tools import BaseTool
from pydantic import BaseModel

from antiloop._service.error import RepetitionError
from antiloop.langchain._bindings import AnyRunnable, Wrapper, selects_model, unbind

Replace = Callable[[AnyRunnable], AnyRunnable]


class ModelWrapper(Wrapper):
    """A wrapper that can be used wherever a chat model is expected."""

    def bind_tools(self, *args: Any, **kwargs: Any) -> AnyRunnable:
        return self._rewrap("bind_tools", args, kwargs)

    def with_structured_output(self, *args: Any, **kwargs: Any) -> AnyRunnable:
        return self._rewrap("with_structured_output", args, kwargs)

    def _rewrap(self, method: str, args: Any, kwargs: Any) -> AnyRunnable:
        return replace_models(getattr(self.bound, method)(*args, **kwargs), self.around)

    @property
    def profile(self) -> Any:
        return getattr(self.bound, "profile", None)


def is_model(runnable: Any) -> bool:
    """A chat model, bare or bound, or one that each call's config selects."""
    while isinstance(runnable, RunnableBinding | Wrapper | DynamicRunnable):
        runnable = runnable.default if isinstance(runnable, DynamicRunnable) else runnable.bound
    return unbind(runnable)[0] is not None or selects_model(runnable)


def replace_models(runnable: AnyRunnable, replace: Replace) -> AnyRunnable:
    """A copy of `runnable` in which `replace` has had each model. Parts without a model are shared."""
    replaced: AnyRunnable = _replace(runnable, replace)
    return replaced


def _replace(part: Any, replace: Replace) -> Any:
    if is_model(part):
        return replace(part)
    if isinstance(part, list | tuple) and type(part) in (list, tuple):
        items = [_replace(item, replace) for item in part]
        return part if all(new is old for new, old in zip(items, part, strict=True)) else type(part)(items)
    if type(part) is dict:
        changed = _changes(part, replace)
        return {**part, **changed} if changed else part
    if not isinstance(part, Runnable) or not isinstance(part, BaseModel) or isinstance(part, BaseTool):
        return part
    if not (changed := _changes({name: getattr(part, name) for name in type(part).model_fields}, replace)):
        return part
    if isinstance(part, RunnableRetry):
        changed["retry_exception_types"] = (_all_but_loops(part.retry_exception_types),)
    return part.model_copy(update=changed)


def _changes(parts: dict[str, Any], replace: Replace) -> dict[str, Any]:
    return {name: new for name, old in parts.items() if (new := _replace(old, replace)) is not old}


def _all_but_loops(kinds: tuple[type[BaseException], ...]) -> type:
    """`with_retry` takes only a list of classes, and would climb the whole ladder again for each of its attempts."""

    class Matcher(type):
        def __instancecheck__(cls, error: object) -> bool:
            return isinstance(error, kinds) and not isinstance(error, RepetitionError)

    return Matcher("RetryableError", (Exception,), {})


def hides_model(part: Any) -> bool:
    """Whether `part` calls a model that `replace_models` cannot reach, as far as LangChain can tell."""
    if isinstance(part, RunnableLambda):
        return any(has_model(dep) or hides_model(dep) for dep in part.deps)
    if is_model(part):
        return False
    if isinstance(part, BaseLanguageModel):
        return True
    if isinstance(part, Runnable) and isinstance(part, BaseModel):
        part = vars(part)
    children = part.values() if type(part) is dict else part if type(part) in (list, tuple) else ()
    return any(map(hides_model, children))


def has_model(part: Any) -> bool:
    """Whether `replace_models` would find one."""
    return _replace(part, lambda model: model.bind()) is not part


def require_model(runnable: Any, caller: str) -> None:
    if not isinstance(runnable, Runnable):
        raise TypeError(f"{caller} takes a Runnable, not {type(runnable).__name__}")
    if not has_model(runnable):
        raise TypeError(
            f"{caller} found no chat model in this {type(runnable).__name__}. For a model that a function or a graph "
            f"calls, apply {caller} to the model itself; for create_agent, use RepetitionMiddleware."
        )
