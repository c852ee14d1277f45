"""Finding the models in a runnable, and changing what they send.

A model usually lies under bindings (tools, a response format, a config) and inside a chain. Arguments and `bind()` on
a chain never reach its model, so a change is made by building the same structure around a changed model.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Self

from langchain_core.language_models import BaseChatModel, BaseLanguageModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import merge_configs
from langchain_core.runnables.configurable import DynamicRunnable
from langchain_core.runnables.retry import RunnableRetry
from langchain_core.tools import BaseTool
from pydantic import BaseModel

from antiloop._core.events import RepetitionError
from antiloop._core.ladder import Ladder, model_objects
from antiloop._core.providers import note_joins
from antiloop._core.sampling import ALIASES, Sampling
from antiloop._drivers.langchain.internals import selected_model, selects_model
from antiloop._drivers.langchain.models import GROUPS, Kwargs, resample, sampling_of
from antiloop._errors import check_type

AnyRunnable = Runnable[Any, Any]

_SAMPLING_ARGUMENTS = frozenset({*GROUPS, *(alias for aliases in ALIASES.values() for alias in aliases)} - {"stop"})


Replace = Callable[[AnyRunnable], AnyRunnable]

_DERIVING = ("bind_tools", "with_structured_output", "configurable_fields", "configurable_alternatives", "model_copy")


class Wrapper(Runnable[Any, Any]):
    """Stands in for a model, and stays around whatever is derived from it, as by `bind_tools`.

    Agent frameworks ask a model for its class, to check it and to turn on features such as prompt caching. So a
    wrapper answers for its model's class and attributes, as a proxy does.
    """

    def __init__(self, bound: AnyRunnable) -> None:
        self.bound = bound

    def around(self, bound: AnyRunnable) -> Self:
        return _restore(type(self), {**vars(self), "bound": bound})  # type: ignore[no-any-return]

    def rewrap(self, derived: AnyRunnable) -> AnyRunnable:
        return replace_models(derived, self.around)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.bound.__class__ if isinstance(self.bound, BaseChatModel) else type(self)

    def __getattr__(self, name: str) -> Any:
        if name == "bound" or (name.startswith("__") and not name.startswith("__pydantic")):
            raise AttributeError(name)
        found = getattr(self.bound, name)
        if name not in _DERIVING:
            return found

        @wraps(found)  # `with_fallbacks` reads a method's return type to see whether the fallbacks need it too.
        def derive(*args: Any, **kwargs: Any) -> AnyRunnable:
            return self.rewrap(found(*args, **kwargs))

        return derive

    def __setattr__(self, name: str, value: Any) -> None:
        model = vars(self).get("bound")
        is_models = isinstance(model, BaseChatModel) and name in model.__class__.model_fields
        setattr(model, name, value) if is_models else super().__setattr__(name, value)

    def with_config(self, config: RunnableConfig | None = None, **kwargs: Any) -> AnyRunnable:
        """A configurable model takes the config in, so that `bind_tools` goes to the model that it selects."""
        if isinstance(self.bound, DynamicRunnable) or selects_model(self.bound):
            return self.around(self.bound.with_config(config, **kwargs))
        return super().with_config(config, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), vars(self))

    @property
    def InputType(self) -> Any:
        return self.bound.InputType

    @property
    def OutputType(self) -> Any:
        return self.bound.OutputType

    @property
    def config_specs(self) -> Any:
        return self.bound.config_specs

    def get_name(self, suffix: str | None = None, *, name: str | None = None) -> str:
        return self.bound.get_name(suffix, name=name)


def _restore(kind: type, state: dict[str, Any]) -> Any:
    wrapper: Any = object.__new__(kind)
    vars(wrapper).update(state)
    return wrapper


def unbind(runnable: Any) -> tuple[BaseChatModel | None, dict[str, Any]]:
    """The model under any bindings, if there is one, and the arguments bound to it."""
    kwargs: dict[str, Any] = {}
    while isinstance(runnable, RunnableBinding | Wrapper):
        if isinstance(runnable, RunnableBinding):
            kwargs = {**runnable.kwargs, **kwargs}
        runnable = runnable.bound
    return (runnable if isinstance(runnable, BaseChatModel) else None), kwargs


def rebind(runnable: Any, change: Callable[[Any], Any]) -> Any:
    """The same bindings around a changed model. `model_copy` on a binding would not reach the model."""
    if isinstance(runnable, Wrapper):
        return runnable.around(rebind(runnable.bound, change))
    if isinstance(runnable, RunnableBinding):
        return runnable.model_copy(update={"bound": rebind(runnable.bound, change)})
    return change(runnable)


def configured(runnable: Any, config: RunnableConfig) -> Any:
    """`runnable` with a configurable model replaced by the one that `config`, and any bound to it, selects."""
    if unbind(runnable)[0]:
        return runnable
    if isinstance(runnable, Wrapper):
        return runnable.around(configured(runnable.bound, config))
    if isinstance(runnable, RunnableBinding):
        return runnable.model_copy(update={"bound": configured(runnable.bound, merge_configs(runnable.config, config))})
    if isinstance(runnable, DynamicRunnable):
        selected = runnable.prepare(config)[0]
        return selected.with_config(runnable.config) if runnable.config else selected
    return selected_model(runnable, config) if selects_model(runnable) else runnable


def check_ladder(ladder: Ladder | None) -> Ladder:
    ladder = check_type("ladder", ladder, Ladder) or Ladder()
    for model in model_objects(ladder):
        if unbind(model)[0] is None:
            raise TypeError(f"ladder: a step's model must be a name or a chat model, not {type(model).__name__}")
    return ladder


def bound_sampling(runnable: Any, kwargs: Kwargs | None = None) -> Sampling:
    model, bound = unbind(runnable)
    return sampling_of(model, {**bound, **(kwargs or {})}) if model else Sampling(provider="unknown", locked=True)


def sampling_for_step(runnable: Any, config: RunnableConfig, kwargs: Kwargs, other: Any) -> Sampling:
    """The settings that a step starts from: those of the model that it switches to, or else the call's own."""
    return bound_sampling(configured(runnable, config), kwargs) if other is None else bound_sampling(other)


def resample_bound(runnable: Any, kwargs: Kwargs, target: Sampling) -> tuple[Any, dict[str, Any]]:
    """The runnable and the call's arguments that send `target`, apart from its instruction."""
    model, bound = unbind(runnable)
    if model is None:
        return runnable, dict(kwargs)
    changed, added = resample(model, {**bound, **kwargs}, target)
    return rebind(runnable, lambda _: changed), {**kwargs, **added}


def portable(kwargs: Kwargs) -> dict[str, Any]:
    """Arguments without the sampling, which another model brings along itself."""
    return {name: value for name, value in kwargs.items() if name not in _SAMPLING_ARGUMENTS}


def switch(runnable: Any, other: Any, kwargs: Kwargs) -> AnyRunnable:
    """`other`, with the tools, response format and config of `runnable`."""
    model, bound = unbind(runnable)
    carried = portable({**bound, **kwargs})
    switched: AnyRunnable
    if type(unbind(other)[0]) is type(model):
        switched = other.bind(**carried)
    else:
        switched = _bind_for_other_provider(other, carried)
    return switched.with_config(runnable.config) if isinstance(runnable, RunnableBinding) else switched


def _bind_for_other_provider(other: Any, kwargs: dict[str, Any]) -> AnyRunnable:
    tools, choice = kwargs.pop("tools", None), kwargs.pop("tool_choice", None)
    if foreign := {name for name in kwargs if not name.startswith(("_", "ls_"))} - {"stop", "parallel_tool_calls"}:
        raise ValueError(
            f"ladder: a step switches to {other.get_name()}, which cannot take {', '.join(sorted(foreign))} from "
            "another provider. Use a model of the same class, or with_structured_output(method='function_calling')."
        )
    if isinstance(choice, dict):
        choice = choice.get("function", choice).get("name") or choice.get("type")
    if tools:
        other = other.bind_tools(tools, tool_choice="any" if choice == "required" else choice)
    bound: AnyRunnable = other.bind(stop=kwargs["stop"]) if "stop" in kwargs else other
    return bound


def instructed(prompt: Any, sampling: Sampling) -> Any:
    """A model's input with the instruction, if there is one. The caller's messages stay as they are."""
    if not sampling.instruction:
        return prompt
    if isinstance(prompt, str):
        return sampling.prompt(prompt)
    messages = prompt.to_messages() if isinstance(prompt, PromptValue) else convert_to_messages(prompt)
    return with_note(messages, sampling.instruction, sampling.model, is_prefilled=True)


def with_note(
    messages: Sequence[BaseMessage], note: str, model: str | None, *, is_prefilled: bool = False
) -> list[Any]:
    last = convert_to_messages(messages[-1:])[0] if messages else None
    if is_prefilled and isinstance(last, AIMessage) and not last.tool_calls:
        return [*with_note(messages[:-1], note, model), last]  # A note after the caller's prefill would end it.
    if last is None or not note_joins("user" if isinstance(last, HumanMessage) else last.type, model):
        return [*messages, HumanMessage(note)]
    content = last.content
    joined = f"{content}\n\n{note}" if isinstance(content, str) else [*content, {"type": "text", "text": note}]
    return [*messages[:-1], last.model_copy(update={"content": joined})]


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
        changed = _replaced_parts(part, replace)
        return {**part, **changed} if changed else part
    if not isinstance(part, Runnable) or not isinstance(part, BaseModel) or isinstance(part, BaseTool):
        return part
    if not (changed := _replaced_parts({name: getattr(part, name) for name in type(part).model_fields}, replace)):
        return part
    if isinstance(part, RunnableRetry):
        changed["retry_exception_types"] = (_all_but_loops(part.retry_exception_types),)
    return part.model_copy(update=changed)


def _replaced_parts(parts: dict[str, Any], replace: Replace) -> dict[str, Any]:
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
