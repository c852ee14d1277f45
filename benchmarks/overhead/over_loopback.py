"""Interfaces timed on ChatOpenAI streaming from a server in another process, whose CPU time does not count."""

import contextlib
import multiprocessing
import statistics
import time

import httpx2
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.callbacks import BaseCallbackHandler

from antiloop import Ladder, guard
from antiloop.http import guard_client
from antiloop.langchain import RepetitionCallbackHandler, RepetitionMiddleware, with_loop_retry
from benchmarks.overhead.in_memory import consume, consume_sync
from tests.support.protocols import Reply
from tests.support.samples import MODELS
from tests.support.server import Server


class Idle(BaseCallbackHandler):
    """What LangChain charges for any handler."""

    run_inline = True


class IdleMiddleware(AgentMiddleware):
    """What LangChain charges for any middleware around a model call."""

    async def awrap_model_call(self, request, handler):
        return await handler(request)


def _serve(pipe, reply, choose):
    with Server() as server:
        server.script(reply)
        server.choose = choose
        pipe.send(server.url)
        with contextlib.suppress(EOFError):
            pipe.recv()


@contextlib.contextmanager
def serving(text="", choose=None):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_serve, args=(theirs, Reply(text), choose), daemon=True
    )
    process.start()
    try:
        yield ours.recv()
    finally:
        ours.close()
        process.join()


def cases(url):
    def chat(**settings):
        return MODELS["chat"](url, **settings)

    def streamed(runnable, config=None):
        return lambda: consume(runnable.astream("x", config))

    def agent(*middleware):
        made = create_agent(model, middleware=middleware)
        return lambda: consume(made.astream({"messages": "x"}, stream_mode="messages"))

    model, config = chat(), {"callbacks": [RepetitionCallbackHandler()]}
    retrying = with_loop_retry(model)
    yield "guard", streamed(model), lambda: consume(guard(model.astream("x"))), 1
    yield "a callback that does nothing", streamed(model), streamed(model, {"callbacks": [Idle()]}), 1
    yield "callback", streamed(model), streamed(model, config), 1
    yield "with_loop_retry", streamed(model), streamed(retrying), 1
    yield "with_loop_retry, live", streamed(model), streamed(with_loop_retry(model, live=True)), 1
    yield (
        "with_loop_retry, sync",
        lambda: consume_sync(model.stream("x")),
        lambda: consume_sync(retrying.stream("x")),
        1,
    )
    yield "a middleware that does nothing", agent(), agent(IdleMiddleware()), 1
    yield "middleware", agent(), agent(RepetitionMiddleware()), 1
    plain = streamed(chat(http_async_client=httpx2.AsyncClient()))
    for name, ladder in {"guard_client": None, "guard_client with a ladder": Ladder()}.items():
        yield name, plain, streamed(chat(http_async_client=guard_client(httpx2.AsyncClient(), ladder=ladder))), 1


async def first_token_seconds(url, rounds):
    """The median wait for the first text, unguarded and under `with_loop_retry`."""

    async def wait_of(runnable):
        started = time.perf_counter()
        arrivals = [time.perf_counter() async for chunk in runnable.astream("x") if chunk.content]
        return arrivals[0] - started

    model = MODELS["chat"](url)
    pairs = [(await wait_of(model), await wait_of(with_loop_retry(model))) for _ in range(rounds)]
    return [statistics.median(waits) for waits in zip(*pairs, strict=True)]


def unstreamed_cases(url):
    """A guarded `ainvoke` streams on the wire, so it is timed against both a plain `ainvoke` and a plain stream."""
    model = MODELS["chat"](url)
    config, retrying = {"callbacks": [RepetitionCallbackHandler()]}, with_loop_retry(model)
    baselines = {"ainvoke": lambda: model.ainvoke("x"), "astream": lambda: consume(model.astream("x"))}
    guarded = {"callback": lambda: model.ainvoke("x", config), "with_loop_retry": lambda: retrying.ainvoke("x")}
    for baseline, plain in baselines.items():
        for name, call in guarded.items():
            yield f"{name}, against a plain {baseline}", plain, call, 1
