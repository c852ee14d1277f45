"""`with_sampling`: a copy of a chain whose models send other settings."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from antiloop._core.ladder import advance
from antiloop._core.sampling import Sampling, Step
from antiloop._drivers.langchain import chains
from antiloop._drivers.langchain.chains import AnyRunnable, Wrapper, replace_models

Input = TypeVar("Input")
Output = TypeVar("Output")
_Adaptation = tuple[AnyRunnable, Any]
"""A model, and its input."""


def with_sampling(runnable: Runnable[Input, Output], sampling: Sampling | None) -> Runnable[Input, Output]:
    """A copy of a model or chain that sends `sampling`, such as `event.suggested`.

    As on a ladder, each model gets only what it accepts, and an instruction if that would change nothing.
    """
    chains.require_model(runnable, "with_sampling")
    if not isinstance(sampling, Sampling | None):
        raise TypeError(f"sampling must be a Sampling, such as event.suggested, not {type(sampling).__name__}")
    step = Step.model_construct(**sampling.model_dump(include=Step.model_fields.keys() - {"model"}) if sampling else {})

    return replace_models(runnable, partial(_resampled, step))


def _resampled(step: Step, model: AnyRunnable) -> AnyRunnable:
    if chains.unbind(model)[0] is None:
        return _Adapted(model, partial(_select_and_resample, step))
    target = advance(chains.bound_sampling(model), step, attempt=2)
    changed, kwargs = chains.resample_bound(model, {}, target)
    if target.instruction:
        changed = _Adapted(changed, partial(_instruct, target))
    result: AnyRunnable = changed.bind(**kwargs) if kwargs else changed
    return result


def _select_and_resample(step: Step, model: AnyRunnable, prompt: Any, config: RunnableConfig | None) -> _Adaptation:
    """What a configurable model accepts is known only once a call's config has selected one."""
    selected = chains.configured(model, ensure_config(config))
    return _resampled(step, selected) if chains.unbind(selected)[0] else selected, prompt


def _instruct(sampling: Sampling, model: AnyRunnable, prompt: Any, config: RunnableConfig | None) -> _Adaptation:
    return model, chains.instructed(prompt, sampling)


class _Adapted(Wrapper):
    """Has each call's model and input changed by a function."""

    def __init__(self, bound: AnyRunnable, adapt: Callable[..., _Adaptation]) -> None:
        super().__init__(bound)
        self._adapt = adapt

    def _make(self, method: str, prompt: Any, config: RunnableConfig | None, kwargs: dict[str, Any]) -> Any:
        model, prompt = self._adapt(self.bound, prompt, config)
        return getattr(model, method)(prompt, config, **kwargs)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._make("invoke", input, config, kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await self._make("ainvoke", input, config, kwargs)

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._make("stream", input, config, kwargs)

    def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._make("astream", input, config, kwargs)
