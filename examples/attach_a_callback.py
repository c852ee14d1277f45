"""Attach a callback: every model call in the chain is watched, and listeners hear of each loop."""

import asyncio

from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate

from antiloop import DetectorService, RepetitionError
from antiloop.langchain import RepetitionCallbackHandler
from antiloop.testing import ReplayChatModel

model = ReplayChatModel(outputs=["The plan has one step. " + "First, check the logs. " * 500])
chain = ChatPromptTemplate([("user", "Make a plan for {goal}.")]) | model | StrOutputParser()

service = DetectorService()
service.subscribe(lambda event: print(f"Event: {event.kind}, {event.repeats} copies of {event.sample!r}"))


async def main():
    try:
        await chain.ainvoke({"goal": "the outage"}, {"callbacks": [RepetitionCallbackHandler(service=service)]})
    except RepetitionError as error:
        print(f"Cut. Try temperature {error.event.suggested.temperature} next.")


asyncio.run(main())
