"""OpenAI Agents SDK: a guard at the HTTP client, and `retry` around each model call, so that no tool runs twice.

Usage: python examples/openai_agents_agent.py [BASE_URL]. The default is the server that `make model` starts.
"""

import asyncio
import sys

import httpx2
from agents import (
    Agent,
    ItemHelpers,
    ModelResponse,
    ModelSettings,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    Usage,
)
from openai import AsyncOpenAI

from antiloop import Sampling, retry
from antiloop.http import guard_client


class Retrying(OpenAIChatCompletionsModel):
    async def get_response(self, system_instructions, input, model_settings, *args, **kwargs):
        async def attempt(sampling):
            settings = model_settings.resolve(ModelSettings(include_usage=True, **sampling.kwargs()))
            items = sampling.messages(ItemHelpers.input_to_new_input_list(input))
            # The guard reads streamed responses, so the call streams even under Runner.run().
            async for event in self.stream_response(system_instructions, items, settings, *args, **kwargs):
                if event.type == "response.completed":
                    response = event.response
            counts = response.usage.model_dump(include={"input_tokens", "output_tokens", "total_tokens"})
            return ModelResponse(response.output, Usage(requests=1, **counts), response_id=None)

        return await retry(attempt, sampling=Sampling(temperature=model_settings.temperature))


async def main(base_url="http://127.0.0.1:8080/v1"):
    async with AsyncOpenAI(base_url=base_url, api_key="none", http_client=guard_client(httpx2.AsyncClient())) as client:
        agent = Agent("poet", model=Retrying("local", client), model_settings=ModelSettings(temperature=0))
        task = "Write a poem about autumn leaves."
        result = await Runner.run(agent, task, run_config=RunConfig(tracing_disabled=True))
    print(repr(result.final_output))


asyncio.run(main(*sys.argv[1:]))
