"""What other middleware and structured output do around a model call stays as it is."""

from langchain.agents import create_agent
from langchain.agents.middleware import LLMToolSelectorMiddleware, ModelFallbackMiddleware, wrap_model_call
from langchain.agents.structured_output import ToolStrategy
from pydantic import BaseModel

from antiloop import Ladder
from antiloop.langchain import RepetitionMiddleware
from tests.support.cuts import CHAT
from tests.support.protocols import USAGE_OUT, Reply
from tests.support.samples import GOOD, HEALTHY, LOOP, LOOPING_ARGS, MODELS


def lookup(query: str) -> str:
    """Look something up."""
    return "found"


def test_a_message_may_be_added_as_a_dict(chat, server):
    @wrap_model_call
    def add_context(request, handler):
        return handler(request.override(messages=[*request.messages, {"role": "user", "content": "context"}]))

    server.script(*[Reply(args='{"query": "tides"}')] * 4, HEALTHY)
    state = create_agent(chat, [lookup], middleware=[add_context, RepetitionMiddleware()]).invoke(CHAT)
    assert state["messages"][-1].text == GOOD
    assert server.bodies[-1]["messages"][-1]["content"].startswith("context\n\nYour last steps")


def test_a_fallback_gets_its_own_settings(chat, server):
    server.choose = lambda body: HEALTHY if body["model"] == "other" else Reply(LOOP)
    fallback = ModelFallbackMiddleware(MODELS["chat"](server.url, model="other", temperature=0))
    assert create_agent(chat, middleware=[RepetitionMiddleware(), fallback]).invoke(CHAT)["messages"][-1].text == GOOD
    assert (server.bodies[-1]["temperature"], server.bodies[-1].get("presence_penalty")) == (0, None)


def test_a_loop_in_a_side_call_leaves_the_main_call_alone(chat, server):
    server.script(Reply('{"tools": [' + '"lookup", ' * 900), Reply('{"tools": ["lookup"]}'), HEALTHY)
    middleware = [RepetitionMiddleware(), LLMToolSelectorMiddleware(model=chat)]
    answer = create_agent(chat, [lookup], middleware=middleware).invoke(CHAT)["messages"][-1]
    assert [body["temperature"] for body in server.bodies] == [0, 0.8, 0]
    assert (answer.usage_metadata["output_tokens"], "antiloop" in answer.response_metadata) == (USAGE_OUT, False)


def test_continue_ends_an_agent_that_waits_for_structured_output(chat, server):
    class Answer(BaseModel):
        query: str

    server.script(Reply(args=LOOPING_ARGS, tool="Answer"))
    middleware = [RepetitionMiddleware(ladder=Ladder(max_retries=1), on_failure="continue")]
    agent = create_agent(chat, response_format=ToolStrategy(Answer), middleware=middleware)
    assert agent.invoke(CHAT, {"recursion_limit": 5})["messages"][-1].text.startswith("Stopped")
    assert len(server.requests) == 2
