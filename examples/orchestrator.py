"""An orchestrator that owns its retries: it reads the events and dispatches a stuck job again."""

import asyncio
import contextlib

from workers import TASKS, models_from_command_line

from antiloop import DetectorService, RepetitionError
from antiloop.langchain import RepetitionCallbackHandler, with_sampling

ATTEMPTS = 3
models = models_from_command_line(__doc__)
service = DetectorService()
handler = RepetitionCallbackHandler(service=service)


async def main():
    unfinished, events = set(TASKS), service.events()

    async def finish(name, outcome):
        print(f"{name}: {outcome!r}")
        unfinished.remove(name)
        if not unfinished:
            await events.aclose()

    async def work(name, model, attempt):
        config = {"callbacks": [handler], "metadata": {"job": name, "attempt": attempt}}
        with contextlib.suppress(RepetitionError):  # The event is dealt with below.
            await finish(name, (await model.ainvoke(TASKS[name], config)).text)

    async with asyncio.TaskGroup() as jobs:
        for name in TASKS:
            jobs.create_task(work(name, models[name], 1))
        async for event in events:
            name, attempt = event.metadata["job"], event.metadata["attempt"]
            if attempt == ATTEMPTS:
                await finish(name, "given up")
                continue
            print(f"{name} looped; dispatching it again at temperature {event.suggested.temperature}")
            jobs.create_task(work(name, with_sampling(models[name], event.suggested), attempt + 1))


asyncio.run(main())
