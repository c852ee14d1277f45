"""A model under `with_loop_retry` is the same model to whatever is built on it."""

import uuid

import pytest
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.runnables import ConfigurableField
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from pydantic import BaseModel

from antiloop.langchain import with_loop_retry
from antiloop.testing import ReplayChatModel
from tests.support.cuts import CHAT
from tests.support.protocols import Reply
from tests.support.samples import GOOD, HEALTHY, LOOP, LOOPING, MODELS, drain


class Lookup(BaseModel):
    """Look something up."""

    query: str


USES = {
    "bind_tools": lambda model: model.bind_tools([Lookup]).invoke("x"),
    "with_structured_output": lambda model: model.with_structured_output(Lookup).invoke("x"),
    "create_agent": lambda model: create_agent(model, [Lookup]).invoke(CHAT),
}


@pytest.mark.parametrize("use", USES)
def test_fallbacks_stay(use, server):
    server.choose = lambda body: Reply(status=500) if body["model"] == "main" else Reply('{"query": "tides"}')
    main, backup = (MODELS["chat"](server.url, model=name) for name in ("main", "backup"))
    USES[use](with_loop_retry(main.with_fallbacks([backup])))
    assert [body["model"] for body in server.bodies] == ["main", "backup"]


@pytest.fixture(params=["alternatives", "init_chat_model"])
def configurable(request, server):
    if request.param == "alternatives":
        small, big = (MODELS["chat"](server.url, model=name) for name in ("small", "big"))
        return small.configurable_alternatives(ConfigurableField("model"), big=big)
    return init_chat_model(
        "small", model_provider="openai", base_url=f"{server.url}/v1", api_key="none", configurable_fields=["model"]
    )


BIG = {"configurable": {"model": "big"}}
SELECTIONS = {
    "inside": lambda model: with_loop_retry(model.bind(stop=["x"]).with_config(BIG)),
    "outside": lambda model: with_loop_retry(model).with_config(BIG).bind_tools([Lookup]),
}


@pytest.mark.parametrize("live", [None, False])
@pytest.mark.parametrize("where", SELECTIONS)
def test_every_attempt_goes_to_the_model_that_a_bound_config_selects(where, live, configurable, server):
    server.script(LOOPING, HEALTHY)
    assert with_loop_retry(SELECTIONS[where](configurable), live=live).invoke("x").text == GOOD
    assert [body["model"] for body in server.bodies] == ["big", "big"]


def test_callbacks_and_tags_on_a_configurable_model_follow_every_attempt(configurable, server):
    server.script(LOOPING, HEALTHY)
    collector = RunCollectorCallbackHandler()
    with_loop_retry(configurable.with_config(callbacks=[collector], tags=["own"]), live=False).invoke("x")
    assert [run.tags for run in collector.traced_runs] == [["own"], ["own"]]


@pytest.mark.parametrize("has_http", [False, True])
async def test_astream_events_keeps_the_callers_run_id(has_http, chat, server):
    server.script(HEALTHY)
    model, run_id = chat if has_http else ReplayChatModel(outputs=[GOOD]), uuid.uuid4()
    plain, wrapped = [await drain(m.astream_events("x", {"run_id": run_id})) for m in (model, with_loop_retry(model))]
    assert [(event["event"], event["run_id"]) for event in wrapped] == [
        (event["event"], str(run_id)) for event in plain
    ]


async def test_astream_events_gives_each_whole_attempt_a_run_of_its_own():
    texts = {}
    async for event in with_loop_retry(ReplayChatModel(outputs=[LOOP, GOOD])).astream_events("x"):
        if event["event"] == "on_chat_model_stream":
            texts[event["run_id"]] = texts.get(event["run_id"], "") + event["data"]["chunk"].text
    first, second = texts.values()
    assert (LOOP.startswith(first), second) == (True, GOOD)


def test_a_setting_that_is_assigned_is_sent(chat, server):
    wrapped = with_loop_retry(chat)
    wrapped.temperature = 0.7
    wrapped.invoke("x")
    assert server.bodies[0]["temperature"] == wrapped.temperature == 0.7
