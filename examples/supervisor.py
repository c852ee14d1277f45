"""A supervisor fans work out to three agents. One loops, is named and retried, and the others carry on."""

import asyncio
import operator
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send
from workers import TASKS, models_from_command_line

from antiloop.langchain import RepetitionMiddleware

# An error in one branch makes LangGraph cancel the others, so a worker that cannot recover reports that instead.
middleware = RepetitionMiddleware(on_failure="continue")
agents = {
    name: create_agent(model, name=name, middleware=[middleware])
    for name, model in models_from_command_line(__doc__).items()
}


class State(TypedDict):
    answers: Annotated[dict[str, str], operator.or_]


def supervisor(state):
    return Command(goto=[Send("worker", {"name": name, "task": task}) for name, task in TASKS.items()])


async def worker(job):
    result = await agents[job["name"]].ainvoke({"messages": job["task"]})
    return {"answers": {job["name"]: result["messages"][-1].text}}


graph = StateGraph(State).add_node(supervisor).add_node(worker).add_edge(START, "supervisor").compile()


async def main():
    async for namespace, mode, data in graph.astream({}, stream_mode=["custom", "updates"], subgraphs=True):
        if mode == "custom" and data["type"] == "repetition_detected":
            print(f"{data['agent']} looped on attempt {data['attempt']}; will retry: {data['will_retry']}")
        elif not namespace and "worker" in data:
            for name, answer in data["worker"]["answers"].items():
                print(f"{name}: {answer!r}")


asyncio.run(main())
