"""A model under `with_loop_retry` is the same model to whatever is built on it."""

import pickle
import uuid
from unittest.mock import Mock

import pytest
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import BaseChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.rate_limiters import BaseRateLimiter
from langchain_core.runnables import ConfigurableField
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from pydantic import BaseModel

from antiloop import Sampling
from antiloop.langchain import with_loop_retry, with_sampling
from antiloop.testing import ReplayChatModel
from tests.support.cuts import CHAT, callback
from tests.support.protocols import Reply
from tests.support.samples import GOOD, HEALTHY, LEAD, LOOP, LOOPING, MODELS, UNIT, drain, loops_once, turns_of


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


def test_with_sampling_reaches_the_model_that_a_call_selects(configurable, server):
    with_sampling(configurable, Sampling(temperature=1.3)).invoke("x", BIG)
    (body,) = server.bodies
    assert (body["model"], body["temperature"], turns_of(body)) == ("big", 1.3, [("user", "x")])


def test_a_live_chain_that_is_wrapped_again_keeps_its_parser():
    chain = with_loop_retry(ReplayChatModel(outputs=[LOOP, GOOD]) | StrOutputParser(), live=True)
    assert with_loop_retry(chain).invoke("x") == GOOD


def test_a_wrapped_model_and_the_callback_can_be_pickled():
    model, config = pickle.loads(pickle.dumps([with_loop_retry(ReplayChatModel(outputs=[LOOP, GOOD])), callback(None)]))
    assert model.invoke("x", config).text == GOOD


@pytest.mark.parametrize("method", ["invoke", "ainvoke"])
async def test_each_retry_asks_the_rate_limiter(method, server):
    limiter = Mock(BaseRateLimiter)
    loops_once(server)
    answer = getattr(with_loop_retry(MODELS["chat"](server.url, rate_limiter=limiter)), method)("x")
    assert (await answer if method == "ainvoke" else answer).response_metadata["antiloop"]["attempts"] == 2
    assert len(limiter.method_calls) == 2


def test_repetition_that_was_accepted_is_read_from_the_cache(server):
    song = LEAD + UNIT * 40 + "That is all."
    server.script(Reply(song))
    model = with_loop_retry(MODELS["chat"](server.url, temperature=0, cache=InMemoryCache()))
    assert model.invoke("x").text == song
    server.script(HEALTHY)
    assert (model.invoke("x").text, server.requests) == (song, [])


def test_a_model_that_passes_its_calls_on_keeps_their_usage(chat):
    class Router(BaseChatModel):
        inner: BaseChatModel

        @property
        def _llm_type(self):
            return "router"

        def _generate(self, messages, stop=None, run_manager=None):
            return self.inner._generate(messages, stop)

        def _stream(self, messages, stop=None, run_manager=None):
            return self.inner._stream(messages, stop)

    assert with_loop_retry(Router(inner=chat)).invoke("x").usage_metadata == chat.invoke("x").usage_metadata
