"""Wrap a stream: it is cut and closed as soon as the model loops."""

import asyncio

from antiloop import RepetitionError, guard
from antiloop.testing import ReplayChatModel

# Any LangChain chat model goes here.
model = ReplayChatModel(outputs=["The plan has one step. " + "First, check the logs. " * 500])


async def main():
    try:
        async for chunk in guard(model.astream("Make a plan.")):
            print(chunk.text, end="")
    except RepetitionError as error:
        print(f"\n\nCut after {error.event.detected_at} characters. Worth keeping: {error.clean_text!r}")


asyncio.run(main())
