"""A chat model together with what is bound to it: tools, a response format, a config."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langchain_core.runnables.configurable import DynamicRunnable

from antiloop._sampling.ladder import Ladder
from antiloop._sampling.providers import note_joins
from antiloop._sampling.settings import ALIASES, Sampling
from antiloop._service.arguments import check_type
from antiloop.langchain._models import GROUPS, Kwargs, resample, sampling_of

AnyRunnable = Runnable[Any, Any]

_SAMPLING_ARGUMENTS = frozenset({*GROUPS, *(alias for aliases in ALIASES.values() for alias in aliases)} - {"stop"})


class Wrapper(Runnable[Any, Any]):
    """Stands in for a model, and stays around it through `bind_tools` and `with_structured_output`."""

    def __init__(self, bound: AnyRunnable) -> None:
        self.bound = bound

    def around(self, bound: AnyRunnable) -> Self:
        other = copy.copy(self)
        other.bound = bound
        return other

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


def selects_model(runnable: Any) -> bool:
    """Whether this is what `init_chat_model` returns when each call's config has a say in the model."""
    return type(runnable).__name__ == "_ConfigurableModel"


def configured(runnable: Any, config: RunnableConfig) -> Any:
    """`runnable` with a configurable model replaced by the one that `config` selects."""

    def select(model: Any) -> Any:
        if isinstance(model, DynamicRunnable):
            return model.prepare(config)[0]
        return model._model(config) if selects_model(model) else model

    return runnable if unbind(runnable)[0] else rebind(runnable, select)


def check_ladder(ladder: Ladder | None) -> Ladder:
    ladder = check_type("ladder", ladder, Ladder) or Ladder()
    for model in ladder.models:
        if not isinstance(model, str) and unbind(model)[0] is None:
            raise TypeError(f"ladder: a step's model must be a name or a chat model, not {type(model).__name__}")
    return ladder


def bound_sampling(runnable: Any, kwargs: Kwargs | None = None) -> Sampling:
    model, bound = unbind(runnable)
    return sampling_of(model, {**bound, **(kwargs or {})}) if model else Sampling(provider="unknown", locked=True)


def sampling_for_step(runnable: Any, kwargs: Kwargs, other: Any) -> Sampling:
    """The settings that a step starts from: those of the model that it switches to, or else the call's own."""
    return bound_sampling(runnable, kwargs) if other is None else bound_sampling(other)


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
    return with_note(messages, sampling.instruction, sampling.model)


def with_note(messages: Sequence[BaseMessage], note: str, model: str | None) -> list[Any]:
    last = messages[-1] if messages else None
    if last is None or not note_joins("user" if isinstance(last, HumanMessage) else last.type, model):
        return [*messages, HumanMessage(note)]
    content = last.content
    joined = f"{content}\n\n{note}" if isinstance(content, str) else [*content, {"type": "text", "text": note}]
    return [*messages[:-1], last.model_copy(update={"content": joined})]
