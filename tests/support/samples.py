"""Texts, replies and models that many tests share."""

import json

from langchain_anthropic import ChatAnthropic
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI

from tests.support.protocols import Reply, tokens

LEAD = "The harbour opens at six.\n"
UNIT = "Let me check the tide table again. "
LOOP = LEAD + UNIT * 400
GOOD = "High water is at a quarter past nine, so leave by eight."
LOOPING_ARGS = json.dumps({"query": LOOP})

LOOPING = Reply(LOOP, delay=0.001)
THINKING_LOOP = Reply(reasoning=LOOP, delay=0.001)
ARGS_LOOP = Reply(args=LOOPING_ARGS, delay=0.001)
HEALTHY = Reply(GOOD)

MODELS = {
    "chat": lambda url, **settings: ChatOpenAI(**_openai(url, settings)),
    "responses": lambda url, **settings: ChatOpenAI(use_responses_api=True, **_openai(url, settings)),
    "ollama": lambda url, **settings: ChatOllama(**{"model": "local", "base_url": url, **settings}),
    "anthropic": lambda url, **settings: ChatAnthropic(
        **{"model": "claude-haiku-4-5", "base_url": url, "api_key": "none", "max_retries": 0, **settings}
    ),
}


def _openai(url, settings):
    return {"model": "local", "base_url": f"{url}/v1", "api_key": "none", "max_retries": 0, **settings}


def temperature_of(body):
    return body.get("options", body.get("generationConfig", body)).get("temperature")


async def stream_of(chunks):
    for chunk in tokens(chunks) if isinstance(chunks, str) else chunks:
        yield chunk


async def drain(stream):
    return [chunk async for chunk in stream]
