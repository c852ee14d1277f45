"""The whole job against SmolLM2 on llama-server."""

import asyncio

import httpx
import pytest
from langchain_openai import ChatOpenAI

from antiloop import Ladder, RepetitionError
from antiloop.langchain import with_loop_retry
from tests.support.programs import python

pytestmark = pytest.mark.model

PROMPT = "Write a poem about autumn leaves."
MAX_TOKENS = 3000


@pytest.fixture(scope="module")
def base_url():
    from tests.support.real_model import serve  # Its converter's packages are not needed by the other tests.

    with serve(threads=1) as url:
        yield url


@pytest.fixture
async def wired(base_url):
    """A greedy model, and the bodies that it has sent."""
    bodies = []

    async def record(request):
        bodies.append(httpx.Response(200, content=request.content).json())

    async with httpx.AsyncClient(event_hooks={"request": [record]}, timeout=120) as client:
        settings = {"temperature": 0, "seed": 1, "max_tokens": MAX_TOKENS, "http_async_client": client}
        yield ChatOpenAI(base_url=base_url, model="local", api_key="none", **settings), bodies


async def test_the_loop_is_cut_and_the_slot_goes_idle(wired, base_url, service, events, no_gc):
    model, _ = wired
    with pytest.raises(RepetitionError) as cut:
        await with_loop_retry(model, service=service, ladder=Ladder(max_retries=0)).ainvoke(PROMPT)
    async with httpx.AsyncClient() as client, asyncio.timeout(60):
        while True:
            slots = (await client.get(base_url.removesuffix("/v1") + "/slots")).json()
            if not any(slot["is_processing"] for slot in slots):
                break
            await asyncio.sleep(0.02)
    decoded = max(token["n_decoded"] for slot in slots for token in slot.get("next_token", ()))
    assert 0 < decoded < MAX_TOKENS / 3
    assert events == [cut.value.event]


async def test_the_retry_goes_out_hotter(wired, service, events):
    model, bodies = wired
    answer = await with_loop_retry(model, service=service).ainvoke(PROMPT)
    assert len(events) == len(bodies) - 1 >= 1
    assert bodies[0]["temperature"] == 0 < 0.7 <= bodies[1]["temperature"]
    assert answer.text
    assert answer.usage_metadata["output_tokens"] > 0


def test_the_demo_runs_live(base_url):
    output = python("-m", "antiloop", "demo", "--base-url", base_url, "--model", "local")
    assert "Live from" in output
    assert "RepetitionDetected" in output
