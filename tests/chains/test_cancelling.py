"""The server sees the disconnect: collector off, error still held, a token every millisecond."""

import asyncio
import gc
import sys
from dataclasses import replace

import pytest
from langchain.agents import create_agent
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableParallel

from antiloop import Ladder, RepetitionError, guard, guard_sync
from antiloop.langchain import RepetitionCallbackHandler, RepetitionMiddleware, with_loop_retry
from tests.support.cuts import ASYNC_CUTS, SYNC_CUTS
from tests.support.protocols import Reply
from tests.support.samples import GOOD, HEALTHY, LOOPING, MODELS, drain

pytestmark = pytest.mark.usefixtures("no_gc")

SLOW_HEALTHY = Reply(" ".join(f"{number * 7919 % 1009} birds" for number in range(1000)), delay=0.001)


@pytest.mark.parametrize("way", ASYNC_CUTS)
async def test_async_cut(way, model, server, service, events, caplog):
    server.script(LOOPING)
    hooks = sys.get_asyncgen_hooks()
    with pytest.raises(RepetitionError) as held:
        await ASYNC_CUTS[way](model, service)
    assert await server.requests[0].cut()
    assert events == [held.value.event]
    assert sys.get_asyncgen_hooks() == hooks
    assert [record.name for record in caplog.records] == ["antiloop"]


@pytest.mark.parametrize("way", SYNC_CUTS)
def test_sync_cut(way, model, server, service, events):
    server.script(LOOPING)
    with pytest.raises(RepetitionError) as held:
        SYNC_CUTS[way](model, service)
    assert server.requests[0].was_cut()
    assert events == [held.value.event]


async def test_only_the_looping_call_is_cancelled(model, server, service):
    server.choose = lambda body: LOOPING if "stuck" in str(body) else replace(HEALTHY, delay=0.05)
    config = {"callbacks": [RepetitionCallbackHandler(service=service)]}
    unguarded, guarded, stuck = await asyncio.gather(
        drain(model.astream("a")), model.ainvoke("b", config), model.ainvoke("stuck", config), return_exceptions=True
    )
    assert "".join(chunk.text for chunk in unguarded) == guarded.text == GOOD
    assert isinstance(stuck, RepetitionError)
    assert sorted([await request.cut() for request in server.requests]) == [False, False, True]


@pytest.mark.parametrize("wrap", [guard, lambda stream, **_: stream], ids=["guard", "callback"])
async def test_a_call_that_the_consumer_starts_is_not_part_of_the_stream(wrap, chat, server, service):
    server.choose = lambda body: LOOPING if "stuck" in str(body) else replace(HEALTHY, delay=0.05)
    config = {"callbacks": [RepetitionCallbackHandler(service=service)]}
    side = None
    with pytest.raises(RepetitionError):
        async for _ in wrap(chat.astream("stuck", config), service=service):
            side = side or asyncio.create_task(drain(guard(chat.astream("other"))))
    assert "".join(chunk.text for chunk in await side) == GOOD


async def test_a_cut_parallel_closes_its_other_branch(model, provider, server, service, caplog):
    server.choose = lambda body: LOOPING if "stuck" in str(body) else SLOW_HEALTHY
    both = RunnableParallel(a=(lambda _: "stuck") | model, b=(lambda _: "fine") | model)
    with pytest.raises(RepetitionError):
        await drain(guard(both.astream("x"), service=service))
    assert [await request.cut() for request in server.requests] == [True, True]
    gc.collect()
    # ChatAnthropic takes any cancelled read for its own timeout, and logs that.
    assert provider == "anthropic" or [record.name for record in caplog.records] == ["antiloop"]


async def test_leaving_the_block_closes_the_connection(model, server, service):
    server.script(SLOW_HEALTHY)
    chain = ChatPromptTemplate([("user", "{q}")]) | model | StrOutputParser()
    async with guard(chain.astream({"q": "x"}), service=service) as stream:
        await anext(stream)
    assert await server.requests[0].cut()


OUTSIDE = {
    "guard": lambda model, service: drain(guard(model.astream("x"), service=service)),
    "callback": lambda model, service: model.ainvoke("x", {"callbacks": [RepetitionCallbackHandler(service=service)]}),
    "retry": lambda model, service: with_loop_retry(model, service=service).ainvoke("x"),
    "retry stream": lambda model, service: drain(with_loop_retry(model, service=service).astream("x")),
    "middleware": lambda model, service: create_agent(
        model, middleware=[RepetitionMiddleware(service=service)]
    ).ainvoke({"messages": "x"}),
}


@pytest.mark.parametrize("way", OUTSIDE)
@pytest.mark.parametrize("provider", ["chat", "anthropic"])
async def test_an_outside_cancellation_is_never_lost(way, provider, server, service, events):
    model = MODELS[provider](server.url)
    for _ in range(5):
        server.script(SLOW_HEALTHY)
        task = asyncio.create_task(OUTSIDE[way](model, service))
        while not server.requests or len(server.requests[0].sent) < 3000:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await server.requests[0].cut()
    assert events == []


async def test_the_loop_is_closed_and_one_retry_goes_out(model, server, service):
    seen = []

    def choose(body):
        seen.extend(request.disconnected_at for request in server.requests)
        return HEALTHY if server.requests else LOOPING

    server.choose = choose
    await with_loop_retry(model, service=service, ladder=Ladder()).ainvoke("x")
    assert await server.requests[0].cut()
    assert len(seen) == 1


def test_a_sync_call_leaves_the_client_as_it_was(chat, server, service):
    server.script(LOOPING, HEALTHY)
    with_loop_retry(chat, service=service).invoke("x")
    assert list(guard_sync(chat.stream("x"), service=service))
    assert chat.root_client._client.event_hooks == {"request": [], "response": []}
