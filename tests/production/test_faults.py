import asyncio
import random
import sys
from dataclasses import replace

import anyio
import httpx2
import openai
import pytest

from antiloop import DetectorService, Policy, RepetitionError, guard, retry, retry_stream
from antiloop._drivers import closing
from antiloop.http import guard_client
from antiloop.langchain import with_loop_retry
from tests.chains.test_cancelling import OUTSIDE
from tests.support.protocols import Reply
from tests.support.resuming import FAULTS, INTERFACES, all_closed, asking, outcome_of
from tests.support.samples import GOOD, HEALTHY, LOOP, LOOPING, PROSE, UNIT, drain, stream_of

BACKENDS = {"asyncio": ("asyncio", {}), "uvloop": ("asyncio", {"use_uvloop": True}), "trio": ("trio", {})}


@pytest.fixture(params=BACKENDS)
def run(request):
    backend, options = BACKENDS[request.param]
    return lambda main, *args: anyio.run(main, *args, backend=backend, backend_options=options)


class Source:
    """Awaits in its reads and in its close, so that a cancellation can land in either."""

    def __init__(self, chunks):
        self.chunks, self.open = iter(chunks), True

    def __aiter__(self):
        return self

    async def __anext__(self):
        await anyio.lowlevel.checkpoint()
        if (chunk := next(self.chunks, None)) is None:
            self.open = False
            raise StopAsyncIteration
        return chunk

    async def aclose(self):
        await anyio.lowlevel.checkpoint()
        self.open = False


async def read_guard(source, service):
    async with guard(source(), service=service) as stream:
        async for _ in stream:
            await anyio.lowlevel.checkpoint()


async def read_retry(source, service):
    await retry(lambda _: read_guard(source, None), service=service)


async def read_retry_stream(source, service):
    stream = retry_stream(lambda _: source(), service=service)
    try:
        async for _ in stream:
            await anyio.lowlevel.checkpoint()
    finally:
        await stream.aclose()


@pytest.mark.parametrize("consume", [read_guard, read_retry, read_retry_stream])
@pytest.mark.parametrize("seed", range(3))
def test_cancelling_at_every_await_point(seed, consume, run, service):
    async def trial(turns):
        chance, sources, outcome = random.Random(seed), [], []

        def source():
            looping = [UNIT * chance.randint(10, 40)] * 40
            sources.append(Source(looping if chance.random() < 0.7 else GOOD.split()))
            return sources[-1]

        async def consumer():
            try:
                await consume(source, service)
            except RepetitionError:
                outcome.append("cut")
            else:
                outcome.append("done")

        tasks, hooks = len(anyio.get_running_tasks()), sys.get_asyncgen_hooks()
        async with anyio.create_task_group() as group:
            group.start_soon(consumer)
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()
        assert not any(source.open for source in sources)
        assert (service.active, len(anyio.get_running_tasks()), sys.get_asyncgen_hooks()) == (0, tasks, hooks)
        return outcome

    async def until_it_is_too_late_to_cancel():
        turns = 0
        while not await trial(turns):
            turns += 1
        return turns

    assert run(until_it_is_too_late_to_cancel) > 0


@pytest.mark.parametrize("consume", [read_guard, read_retry, read_retry_stream])
async def test_a_native_cancellation_at_every_await_point_closes_the_source(consume, service):
    sources = []

    def source():
        sources.append(Source([UNIT * 5] * 40))
        return sources[-1]

    for turns in range(1, 60):
        task = asyncio.create_task(consume(source, service))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises((asyncio.CancelledError, RepetitionError)):
            await task
        assert not any(source.open for source in sources)


@pytest.mark.parametrize("backend", ["asyncio", "uvloop"])
def test_a_native_cancellation_at_every_await_point_closes_the_socket(backend, server, service):
    async def main():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            for turns in range(12):
                server.script(LOOPING)
                source = await client.chat.completions.create(model="local", messages=[], stream=True)
                reading = asyncio.Event()

                def read(chunk, reading=reading):
                    reading.set()
                    return LOOP

                task = asyncio.create_task(drain(guard(source, service=service, read=read)))
                await reading.wait()
                for _ in range(turns):
                    await asyncio.sleep(0)
                task.cancel()
                with pytest.raises((asyncio.CancelledError, RepetitionError)):
                    await task
                assert await server.requests[0].cut()
                async with asyncio.timeout(10):
                    while len(asyncio.all_tasks()) > 1:
                        await asyncio.sleep(0.001)

    anyio.run(main, backend_options=BACKENDS[backend][1])


# On trio, httpx2 leaves a generator of its own unclosed whenever a response is closed early, guarded or not.
@pytest.mark.filterwarnings("ignore:Async generator 'httpcore2:ResourceWarning")
@pytest.mark.parametrize("at_client", [False, True])
def test_a_real_socket_and_the_events_on_every_backend(at_client, run, server, service):
    async def main():
        heard = anyio.Event()

        async def listener(event):
            heard.set()

        service.subscribe(listener)
        server.script(LOOPING)
        http = guard_client(httpx2.AsyncClient(), service=service) if at_client else None
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=http) as client:
            reader = service.events()
            source = await client.chat.completions.create(model="local", messages=[], stream=True)
            with pytest.raises(RepetitionError) as cut:
                await drain(source if at_client else guard(source, service=service))
            assert await anyio.to_thread.run_sync(server.requests[0].was_cut)
        await heard.wait()
        assert await anext(reader) == cut.value.event

    run(main)


@pytest.mark.parametrize("way", OUTSIDE)
async def test_a_server_that_stalls_yields_to_the_callers_timeout(way, model, server, service):
    server.script(replace(HEALTHY, stall_after=5))
    task = asyncio.create_task(OUTSIDE[way](model, service))
    while not server.requests or not server.requests[0].sent:
        await asyncio.sleep(0.001)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(task, 0.02)
    assert await server.requests[0].cut()


@pytest.mark.parametrize("way", OUTSIDE)
async def test_a_connection_dropped_mid_chunk_gives_the_same_error_as_unguarded(way, model, server, service, events):
    server.script(replace(HEALTHY, drop_after=5))
    with pytest.raises(Exception, match=r"(?i)connection") as unguarded:
        await drain(model.astream("x"))
    with pytest.raises(type(unguarded.value)):
        await OUTSIDE[way](model, service)
    assert (len(server.requests), events) == (2, [])


async def test_a_retry_that_is_refused_even_without_its_settings_gives_the_servers_error(chat, server, service, events):
    server.script(LOOPING, Reply(status=400))
    with pytest.raises(openai.BadRequestError):
        await with_loop_retry(chat, service=service).ainvoke("x")
    assert (len(server.requests), len(events)) == (3, 1)


@pytest.mark.parametrize("interface", INTERFACES)
async def test_a_fault_in_a_retry_never_gives_half_an_answer(interface, server):
    async with asking(interface, server.url, DetectorService()) as ask:
        for fault, (right, _) in FAULTS.items():
            assert (fault, await outcome_of(fault, ask, server, PROSE)) == (fault, right)
            assert await all_closed(server)


@pytest.mark.parametrize("fault", ["hangs", "raises"])
def test_a_close_that_fails_does_not_hide_the_loop(fault, run, service, events, monkeypatch, caplog):
    monkeypatch.setattr(closing, "CLOSE_SECONDS", 0.01)

    class Broken(Source):
        async def aclose(self):
            if fault == "raises":
                raise OSError
            await anyio.sleep_forever()

    with pytest.raises(RepetitionError):
        run(drain, guard(Broken([LOOP]), service=service))
    assert len(events) == 1
    assert "Closing a stream" in caplog.text


async def test_a_rule_that_raises_breaks_no_stream():
    class Broken:
        def start(self):
            return self

        def feed(self, text):
            raise ValueError

    service = DetectorService(Policy(rules=[Broken()]))
    assert "".join(await drain(guard(stream_of(GOOD), service=service))) == GOOD
    with pytest.raises(RepetitionError):
        await drain(guard(stream_of(LOOP), service=service))
