"""Find the prompts that loop, then put each strategy to them."""

import asyncio
from collections.abc import Mapping, Sequence

from rich.progress import Progress

from .model import Model
from .outcome import Outcome
from .prompts import Prompt
from .strategies import Strategy, no_guard


class Experiment:
    def __init__(self, model: Model, progress: Progress, parallel: int) -> None:
        self._model, self._progress = model, progress
        self._slots = asyncio.Semaphore(parallel)

    async def looping_prompts(self, candidates: Sequence[Prompt]) -> list[Prompt]:
        outcomes = await self._run("finding loops", no_guard, candidates)
        return [outcome.prompt for outcome in outcomes if outcome.looped]

    async def compare(self, strategies: Mapping[str, Strategy], prompts: Sequence[Prompt]) -> dict[str, list[Outcome]]:
        runs = await asyncio.gather(*(self._run(name, strategy, prompts) for name, strategy in strategies.items()))
        return dict(zip(strategies, runs, strict=True))

    async def _run(self, label: str, strategy: Strategy, prompts: Sequence[Prompt]) -> list[Outcome]:
        bar = self._progress.add_task(label, total=len(prompts))

        async def run_one(prompt: Prompt) -> Outcome:
            async with self._slots:
                attempts = await strategy(self._model, prompt.text)
            self._progress.advance(bar)
            return Outcome(prompt, attempts)

        return await asyncio.gather(*map(run_one, prompts))
