"""Pydantic AI: a guard at the HTTP client, and `retry` around each model call, so that no tool runs twice.

Usage: python examples/pydantic_ai_agent.py [BASE_URL]. The default is the server that `make model` starts.
"""

import asyncio
import sys

import httpx2
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.messages import ModelRequest, UserPromptPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.openai import OpenAIProvider

from antiloop import Sampling, retry
from antiloop.http import guard_client


class Retrying(WrapperModel):
    async def request(self, messages, model_settings, model_request_parameters):
        settings = model_settings or {}

        async def attempt(sampling):
            note = [ModelRequest([UserPromptPart(sampling.instruction)])] if sampling.instruction else []
            changed = {**settings, **sampling.kwargs()}
            # The guard reads streamed responses, so the call streams even under agent.run().
            async with self.wrapped.request_stream(messages + note, changed, model_request_parameters) as stream:
                async for _ in stream:
                    pass
            return stream.get()

        return await retry(attempt, sampling=Sampling(temperature=settings.get("temperature")))


async def main(base_url="http://127.0.0.1:8080/v1"):
    async with AsyncOpenAI(base_url=base_url, api_key="none", http_client=guard_client(httpx2.AsyncClient())) as client:
        model = Retrying(OpenAIChatModel("local", provider=OpenAIProvider(openai_client=client)))
        result = await Agent(model, model_settings={"temperature": 0}).run("Write a poem about autumn leaves.")
    print(repr(result.output))


asyncio.run(main(*sys.argv[1:]))
