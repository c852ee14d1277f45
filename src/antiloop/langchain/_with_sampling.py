"""`with_sampling`: an event's suggestion, applied by an orchestrator that makes its own retries."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeVar

from langchain_core.runnables import Runnable, RunnableConfig

from antiloop._sampling.advance import advance
from antiloop._sampling.settings import Sampling, Step
from antiloop.langchain._bindings import AnyRunnable, bound_sampling, instructed, resample_bound
from antiloop.langchain._tree import ModelWrapper, replace_models, require_model

Input = TypeVar("Input")
Output = TypeVar("Output")


def with_sampling(runnable: Runnable[Input, Output], sampling: Sampling | None) -> Runnable[Input, Output]:
    """A copy of a model or chain that sends `sampling`, such as `event.suggested`.

    As on a ladder, each model gets only what it accepts, and an instruction if that would change nothing.
    """
    require_model(runnable, "with_sampling")
    if not isinstance(sampling, Sampling | None):
        raise TypeError(f"sampling must be a Sampling, such as event.suggested, not {type(sampling).__name__}")
    step = Step.model_construct(**sampling.model_dump(include=Step.model_fields.keys() - {"model"}) if sampling else {})

    def apply(model: AnyRunnable) -> AnyRunnable:
        target = advance(bound_sampling(model), step, attempt=2)
        changed, kwargs = resample_bound(model, {}, target)
        if target.instruction:
            changed = _Instructed(changed, target)
        result: AnyRunnable = changed.bind(**kwargs) if kwargs else changed
        return result

    return replace_models(runnable, apply)


class _Instructed(ModelWrapper):
    def __init__(self, bound: AnyRunnable, sampling: Sampling) -> None:
        super().__init__(bound)
        self._sampling = sampling

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self.bound.invoke(instructed(input, self._sampling), config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await self.bound.ainvoke(instructed(input, self._sampling), config, **kwargs)

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        return self.bound.stream(instructed(input, self._sampling), config, **kwargs)

    def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        return self.bound.astream(instructed(input, self._sampling), config, **kwargs)
