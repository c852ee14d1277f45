"""The ways of dealing with a loop that are compared. Each returns the attempts that it made."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from antiloop import Ladder, RepetitionError, Step, retry

from .generation import Generation
from .model import GREEDY, Model

ATTEMPTS = 3
TERSE_STEP = Step(temperature=0.7, frequency_penalty=0.3, instruction="Be concise, and do not repeat yourself.")

Strategy = Callable[[Model, str], Awaitable[list[Generation]]]


async def no_guard(model: Model, prompt: str) -> list[Generation]:
    return [await model.unguarded(prompt)]


async def retry_unchanged(model: Model, prompt: str) -> list[Generation]:
    """A plain loop, because `retry` never sends the same request twice. Being identical, the retries are replays."""
    attempts: list[Generation] = []
    for _ in range(ATTEMPTS):
        with suppress(RepetitionError):
            await model.guarded(prompt, GREEDY, attempts)
            break
    return attempts


async def climb(ladder: Ladder, model: Model, prompt: str) -> list[Generation]:
    attempts: list[Generation] = []
    with suppress(RepetitionError):
        await retry(lambda sampling: model.guarded(prompt, sampling, attempts), ladder=ladder, sampling=GREEDY)
    return attempts


STRATEGIES: dict[str, Strategy] = {
    "no-guard": no_guard,
    "unchanged": retry_unchanged,
    "plus-0.2": partial(climb, Ladder(steps=[Step(temperature=0.2), Step(temperature=0.4)])),
    "default": partial(climb, Ladder()),
    "terse": partial(climb, Ladder(steps=[TERSE_STEP, Step(temperature=1.0)])),
}
