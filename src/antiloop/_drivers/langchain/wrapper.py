"""`with_loop_retry`: a wrapper around each model of a chain.

A model with an HTTP client recovers within one run, under the transport. The attempts here are for the rest: a model
without one, a step that switches to another model object, and a caller who has asked for whole attempts.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Literal, TypeVar

from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableSequence

from antiloop._core.ladder import Ladder, model_objects
from antiloop._core.retries import Retries
from antiloop._core.scope import Scope, checked_scope, open_scopes, service_of
from antiloop._core.service import DetectorService
from antiloop._drivers.closing import Cancellation
from antiloop._drivers.langchain import chains
from antiloop._drivers.langchain.callback import with_scope
from antiloop._drivers.langchain.chains import AnyRunnable, Wrapper, has_model, is_model, replace_models
from antiloop._errors import logger

Input = TypeVar("Input")
Output = TypeVar("Output")


def with_loop_retry(
    runnable: Runnable[Input, Output],
    *,
    ladder: Ladder | None = None,
    service: DetectorService | None = None,
    live: bool | None = None,
    on_loop: Literal["raise", "observe"] = "raise",
) -> Runnable[Input, Output]:
    """The same runnable, in which a model call that loops is cut and goes on further up the ladder.

    Args:
        runnable: A chat model or a chain that holds some. Nothing but the model call is repeated.
        ladder: The attempts after a loop.
        service: The policy and the listeners.
        live: By default a stream flows at once, and goes on after a loop as if there had been none. `False` releases
            an attempt only once it has ended well. `True` streams every attempt in full, with a `RepetitionDetected`
            in between that means "discard what you have".
        on_loop: `"observe"` only reports, and changes nothing about the call.
    """
    chains.require_model(runnable, "with_loop_retry")
    settings = checked_scope(service, on_loop, ladder=chains.check_ladder(ladder))
    if live not in (None, True, False):
        raise TypeError(f"live must be True, False or None, not {live!r}")
    if chains.hides_model(runnable):
        logger.warning("with_loop_retry cannot reach a model inside a function of this chain; apply it to that model.")
    return _wrapped(runnable, settings, live)


def _wrapped(runnable: AnyRunnable, settings: Scope, live: bool | None) -> AnyRunnable:
    def wrap(model: AnyRunnable, tail: AnyRunnable | None = None, *, live: bool | None = live and False) -> AnyRunnable:
        for other in model_objects(settings.ladder) if settings.ladder else ():
            chains.switch(model, other, {})  # Fails now if the two do not fit.
        if isinstance(model, _Retrying):
            tails = [part for part in (model.tail, tail) if part is not None]
            model, tail = model.bound, _sequence(tails) if tails else None
        return _Retrying(model, settings, tail, live)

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

    return wrap_live(runnable) if live and settings.on_loop != "observe" else replace_models(runnable, wrap)


def _sequence(steps: list[AnyRunnable], name: str | None = None) -> AnyRunnable:
    return RunnableSequence(*steps, name=name) if len(steps) > 1 else steps[0]


class _Retrying(Wrapper):
    """Makes no run of its own, so a healthy call's trace and events are those of the model alone."""

    feeds_events = False
    """Whether the output's only reader is `astream_events`."""

    def __init__(self, bound: AnyRunnable, settings: Scope, tail: AnyRunnable | None, live: bool | None) -> None:
        super().__init__(bound)
        self.settings, self.tail, self.live = settings, tail, live
        self.has_other_models = bool(settings.ladder and model_objects(settings.ladder))

    @property
    def OutputType(self) -> Any:
        return (self.tail or self.bound).OutputType

    def rewrap(self, derived: AnyRunnable) -> AnyRunnable:
        return _wrapped(derived, self.settings, self.live)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        call = _RetriedCall(self, input, config, kwargs)
        for attempt in call.retries:
            with attempt:
                answer = call.make("invoke")
                break
        return answer

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        call = _RetriedCall(self, input, config, kwargs)
        for attempt in call.retries:
            with attempt:
                answer = await call.make("ainvoke")
                break
        return answer

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        call = _RetriedCall(self, input, config, kwargs, is_streamed=True)
        for attempt in call.retries:
            yield from call.between_attempts()
            with attempt, closing(call.make("stream")) as chunks:
                for chunk in chunks:
                    if call.releases(chunk):
                        yield chunk
                        yield from chunks
                break
        yield from call.held

    async def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        call = _RetriedCall(self, input, config, kwargs, is_streamed=True)
        for attempt in call.retries:
            for event in call.between_attempts():
                yield event
            with attempt:
                async with aclosing(call.make("astream")) as chunks:
                    cancellation, flows = Cancellation(), False
                    async for chunk in chunks:
                        if cancellation.is_requested():
                            cancellation.deliver()
                        if flows := flows or call.releases(chunk):
                            yield chunk
                        if cancellation.is_requested():
                            cancellation.forget()
                break
        for chunk in call.held:
            yield chunk

    # A chat model's other entry points recover under the transport, and are otherwise cut.

    def _scoped(self, config: RunnableConfig | None) -> RunnableConfig:
        return with_scope(config, self.settings)

    def astream_events(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if kwargs.get("version") == "v3":
            return self.bound.astream_events(input, self._scoped(config), **kwargs)
        source = self.around(self.bound)
        source.feeds_events = kwargs.get("version", "v2") == "v2"
        return Runnable.astream_events(source, input, config, **kwargs)

    def stream_events(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self.bound.stream_events(input, self._scoped(config), **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name not in ("generate", "agenerate", "generate_prompt", "agenerate_prompt"):
            return found

        def scoped(prompts: Any, stop: Any = None, callbacks: Any = None, **kwargs: Any) -> Any:
            return found(prompts, stop, self._scoped({"callbacks": callbacks})["callbacks"], **kwargs)

        return scoped


class _RetriedCall:
    """One call of a `_Retrying`, over all its attempts."""

    def __init__(
        self,
        owner: _Retrying,
        prompt: Any,
        config: RunnableConfig | None,
        kwargs: dict[str, Any],
        *,
        is_streamed: bool = False,
    ) -> None:
        self._prompt, self._kwargs, self._tail = prompt, kwargs, owner.tail
        settings, ladder = owner.settings, owner.settings.ladder
        self._is_observing = settings.on_loop == "observe"
        assert ladder
        # Another model object answers in a message of its own, which cannot continue one that has been shown.
        is_whole = owner.live is not None or (is_streamed and owner.has_other_models)
        self._scope = scope = Scope(settings.service, settings.on_loop)
        self._config = with_scope(config, scope)
        self._feeds_events = owner.feeds_events
        self._live = owner.live and not owner.feeds_events
        self._model = owner.bound
        sampling_of = partial(chains.sampling_for_step, self._model, self._config, kwargs)
        service = service_of([scope, *open_scopes()])
        self.retries = Retries(Ladder(steps=()) if self._is_observing else ladder, sampling_of, service)
        scope.retries = self.retries
        scope.ladder = None if is_whole or ladder.resume == "never" else ladder
        self.held: list[Any] = []
        self._announced = 0

    def make(self, method: str) -> Any:
        model, kwargs, config, prompt = self._model, self._kwargs, self._config.copy(), self._prompt
        if self.retries.attempts:
            config.pop("run_id", None)
        if self.retries.is_changed:
            setup, model = self.retries.setup, chains.configured(model, config)
            if setup.model is not None:
                model, kwargs = chains.switch(model, setup.model, kwargs), {}
            model, kwargs = chains.resample_bound(model, kwargs, setup.sampling)
            prompt = chains.instructed(prompt, setup.sampling)
        return getattr(model | self._tail if self._tail else model, method)(prompt, config, **kwargs)

    def releases(self, chunk: Any) -> bool:
        """Whether the reader gets this chunk now. Otherwise it is held until its attempt has ended well."""
        if self._feeds_events:
            # astream_events shows the output as the first run's tokens, and hears those of later runs from the model.
            return not self._announced
        if self._scope.is_seamless or self._live or self._is_observing:
            return True
        self.held.append(chunk)
        return False

    def between_attempts(self) -> list[Any]:
        self.held, self._scope.is_seamless = [], False
        cut, self._announced = self.retries.attempts[self._announced :], len(self.retries.attempts)
        return [attempt.event for attempt in cut[-1:] if self._live]
