"""Retry hotter: the chain is called as before, and a model call that loops is made again."""

import asyncio

from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate

from antiloop.langchain import with_loop_retry
from antiloop.testing import ReplayChatModel

model = ReplayChatModel(outputs=["First, check the logs. " * 500, "Check the logs, then roll back."])
chain = ChatPromptTemplate([("user", "Make a plan for {goal}.")]) | model | StrOutputParser()

print(asyncio.run(with_loop_retry(chain).ainvoke({"goal": "the outage"})))
print("Temperatures:", [call.temperature for call in model.calls])
