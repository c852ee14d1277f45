"""Every interface that resumes an answer, and the faults that it may meet, for tests and benchmarks."""

import asyncio
import contextlib
from dataclasses import replace

import httpx2
from langchain.agents import create_agent
from openai import AsyncOpenAI

from antiloop import Ladder, RepetitionDetected, Sampling, retry_stream
from antiloop.http import guard_client
from antiloop.langchain import RepetitionMiddleware, with_loop_retry
from antiloop.proxy import create_app
from tests.proxy.servers import AppServer
from tests.support.protocols import Reply, tokens
from tests.support.samples import MODELS, REST, UNIT, going_on, temperature_of

INTERFACES = ("with_loop_retry", "middleware", "guard_client", "retry_stream", "proxy")


@contextlib.asynccontextmanager
async def asking(interface, url, service):
    """Yields a function that streams the answer to a prompt, and returns the text that a reader ends up with."""
    async with contextlib.AsyncExitStack() as stack:
        limits = httpx2.Limits(max_connections=None)
        client = await stack.enter_async_context(httpx2.AsyncClient(limits=limits, timeout=None, trust_env=False))
        if interface == "proxy":
            proxy = stack.enter_context(AppServer())
            proxy.app, url = create_app(url, service=service), proxy.url
        elif interface == "guard_client":
            guard_client(client, ladder=Ladder(), service=service)
        model = MODELS["chat"](url, temperature=0, http_async_client=client, stream_chunk_timeout=None)
        if interface == "with_loop_retry":
            model = with_loop_retry(model, service=service)
        agent = create_agent(model, middleware=[RepetitionMiddleware(service=service)])
        sdk = AsyncOpenAI(base_url=f"{url}/v1", api_key="none", http_client=client)

        async def ask_model(prompt):
            return "".join([chunk.text async for chunk in model.astream(prompt)])

        async def ask_agent(prompt):
            stream = agent.astream({"messages": prompt}, stream_mode="messages")
            return "".join([chunk.text async for chunk, _ in stream])

        async def ask_sdk(prompt):
            def open_stream(sampling):
                messages = sampling.messages([{"role": "user", "content": prompt}])
                return sdk.chat.completions.create(messages=messages, stream=True, **sampling.kwargs())

            texts = []
            async for item in retry_stream(open_stream, sampling=Sampling(model="m", temperature=0), service=service):
                if isinstance(item, RepetitionDetected):
                    texts = []
                elif item.choices:
                    texts.append(item.choices[0].delta.content or "")
            return "".join(texts)

        yield {"middleware": ask_agent, "retry_stream": ask_sdk}.get(interface, ask_model)


FAULTS = {
    "The retry loops too": ("resumed", lambda body, number: going_on(body, REST + UNIT * 400 * (number == 1))),
    "The retry's settings are refused": (
        "resumed",
        lambda body, number: Reply(status=400) if temperature_of(body) else going_on(body),
    ),
    "The retry meets a rate limit once": (
        "resumed",
        lambda body, number: Reply(status=429) if number == 1 else going_on(body),
    ),
    "The retry always gets HTTP 503": ("error", lambda body, number: Reply(status=503)),
    "The retry's connection drops": ("error", lambda body, number: replace(going_on(body), drop_after=12)),
    "The retry stalls and the caller gives up": ("error", lambda body, number: replace(going_on(body), stall_after=12)),
}
"""For each, the right outcome, and the server's reply to each request after the one that looped."""


async def outcome_of(fault, ask, server, good):
    """The model writes `good` and then loops. "wrong" is an answer that is incomplete, or that shows the loop."""
    loop = Reply(good + UNIT * 400, stall_after=len(tokens(good + UNIT * 300)))
    server.requests = requests = []
    server.choose = lambda body: FAULTS[fault][1](body, len(requests)) if requests else loop
    task = asyncio.create_task(ask("x"))
    while not task.done():
        if "stalls" in fault and requests[1:] and requests[1].sent.count(b"data:") == 12:
            task.cancel()
        await asyncio.wait([task], timeout=0.005)
    if task.cancelled() or task.exception():
        return "error"
    text = task.result()
    return "resumed" if text.startswith(good) and text.endswith(REST) and text.count(UNIT) <= 6 else "wrong"


async def all_closed(server):
    for request in server.requests:
        await request.cut()
    return all(request.over.is_set() for request in server.requests)
