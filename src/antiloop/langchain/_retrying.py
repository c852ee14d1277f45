"""`with_loop_retry`: a ladder around each model of a chain."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableSequence

from antiloop._retry import drivers
from antiloop._retry.climb import Climb
from antiloop._sampling.ladder import Ladder
from antiloop._service.arguments import check_type
from antiloop._service.log import logger
from antiloop._service.service import DetectorService
from antiloop._streams.checker import PassThrough
from antiloop.langchain._bindings import (
    AnyRunnable,
    check_ladder,
    configured,
    instructed,
    resample_bound,
    sampling_for_step,
    switch,
)
from antiloop.langchain._cache import without_caching_loops
from antiloop.langchain._callback import RepetitionCallbackHandler, with_handler
from antiloop.langchain._tree import ModelWrapper, has_model, hides_model, is_model, replace_models, require_model

Input = TypeVar("Input")
Output = TypeVar("Output")


def with_loop_retry(
    runnable: Runnable[Input, Output],
    *,
    ladder: Ladder | None = None,
    service: DetectorService | None = None,
    live: bool = False,
) -> Runnable[Input, Output]:
    """The same runnable, in which a model call that loops is cut and made again further up the ladder.

    Args:
        runnable: A chat model or a chain that holds some. Nothing but the model call is repeated.
        ladder: The attempts after a loop.
        service: The policy and the listeners.
        live: Stream each attempt at once, with a `RepetitionDetected` in between that means "discard what you
            have". Otherwise `stream` and `astream` release an attempt once it has ended well.
    """
    require_model(runnable, "with_loop_retry")
    ladder, service = check_ladder(ladder), check_type("service", service, DetectorService)
    if hides_model(runnable):
        logger.warning("with_loop_retry cannot reach a model inside a function of this chain; apply it to that model.")

    def wrap(model: AnyRunnable, tail: AnyRunnable | None = None, *, live: bool = False) -> AnyRunnable:
        for other in ladder.models:
            if not isinstance(other, str):
                switch(model, other, {})  # Fails now if the two do not fit.
        return _Retrying(model.bound if isinstance(model, _Retrying) else model, ladder, service, tail, live=live)

    def wrap_live(part: AnyRunnable) -> AnyRunnable:
        if is_model(part):
            return wrap(part, live=True)
        if isinstance(part, RunnableBinding):
            return part.model_copy(update={"bound": wrap_live(part.bound)})
        if isinstance(part, RunnableSequence):
            last = max(index for index, step in enumerate(part.steps) if has_model(step))
            if is_model(model := part.steps[last]):
                head = [replace_models(step, wrap) for step in part.steps[:last]]
                # A parser accumulates its input, so each attempt needs a fresh run of it.
                tail = part.steps[last + 1 :]
                return _sequence([*head, wrap(model, _sequence(tail) if tail else None, live=True)], part.name)
        return replace_models(part, wrap)

    return wrap_live(runnable) if live else replace_models(runnable, wrap)


def _sequence(steps: list[AnyRunnable], name: str | None = None) -> AnyRunnable:
    return RunnableSequence(*steps, name=name) if len(steps) > 1 else steps[0]


class _Retrying(ModelWrapper):
    """Makes no run of its own, so a healthy call's trace and events are those of the model alone."""

    def __init__(
        self,
        bound: AnyRunnable,
        ladder: Ladder,
        service: DetectorService | None,
        tail: AnyRunnable | None,
        *,
        live: bool,
    ) -> None:
        super().__init__(bound)
        self.ladder, self.service, self.tail, self.live = ladder, service, tail, live
        self.handler = RepetitionCallbackHandler(service=service)

    @property
    def OutputType(self) -> Any:
        return (self.tail or self.bound).OutputType

    def _rewrap(self, method: str, args: Any, kwargs: Any) -> AnyRunnable:
        changed = getattr(self.bound, method)(*args, **kwargs)
        return with_loop_retry(changed, ladder=self.ladder, service=self.service, live=self.live)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        call = _Call(self, input, config, kwargs)
        return drivers.run_sync(call.climb, lambda _: call.make("invoke"))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        call = _Call(self, input, config, kwargs)
        return await drivers.run(call.climb, lambda _: call.make("ainvoke"))

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        call = _Call(self, input, config, kwargs)
        if self.live:
            yield from drivers.stream_sync(lambda: call.climb, lambda _: call.make("stream"), PassThrough)
        else:
            yield from drivers.run_sync(call.climb, lambda _: list(call.make("stream")))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        call = _Call(self, input, config, kwargs)
        if self.live:
            attempts = drivers.stream(lambda: call.climb, lambda _: call.make("astream"), PassThrough)
            async with aclosing(attempts):
                async for chunk in attempts:
                    yield chunk
            return

        async def collect(climb: Climb) -> list[Any]:
            climb.awaited_by = asyncio.current_task()
            async with aclosing(call.make("astream")) as chunks:
                return [chunk async for chunk in chunks]

        for chunk in await drivers.run(call.climb, collect):
            yield chunk


class _Call:
    """One call of a `_Retrying`, over all its attempts."""

    def __init__(self, owner: _Retrying, prompt: Any, config: RunnableConfig | None, kwargs: dict[str, Any]) -> None:
        self._prompt, self._kwargs, self._tail = prompt, kwargs, owner.tail
        self._config = with_handler(config, owner.handler)
        self._model = model = configured(owner.bound, self._config)
        self.climb = Climb(owner.ladder, partial(sampling_for_step, model, kwargs), owner.service)

    def make(self, method: str) -> Any:
        model, kwargs, config = self._model, self._kwargs, self._config.copy()
        # astream_events takes the tokens of the run that it has named from the output, where they come late or mixed.
        if self.climb.retried or (method == "astream" and _is_tapped(config)):
            config.pop("run_id", None)
        prompt = self._prompt
        if attempt := self.climb.attempt:
            if attempt.model is not None:
                model, kwargs = switch(model, attempt.model, kwargs), {}
            model, kwargs = resample_bound(model, kwargs, attempt.sampling)
            prompt = instructed(prompt, attempt.sampling)
        model = without_caching_loops(model, self.climb.service.policy)
        runnable = model | self._tail if self._tail else model
        return getattr(runnable, method)(prompt, config, **kwargs)


def _is_tapped(config: RunnableConfig) -> bool:
    callbacks: Any = config.get("callbacks")
    return any(hasattr(handler, "tap_output_aiter") for handler in getattr(callbacks, "handlers", callbacks))
