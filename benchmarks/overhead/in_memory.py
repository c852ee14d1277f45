"""Interfaces timed on chunks that are ready in memory, where nothing hides their cost."""

from langchain_core.messages import AIMessageChunk
from openai.types.chat import ChatCompletionChunk

from antiloop import guard, guard_sync, retry_stream
from tests.support.protocols import ENDPOINTS, Reply


async def source(chunks):
    for chunk in chunks:
        yield chunk


async def consume(stream):
    async for _ in stream:
        pass


def consume_sync(stream):
    for _ in stream:
        pass


def cases(pieces):
    """Yields a name, the plain call, the guarded call, and how many streams one call reads."""
    documents = list(ENDPOINTS["/chat/completions"][0](Reply("".join(pieces)), {"model": "local"}, 1))[1:-2]
    kinds = {
        "strings": pieces,
        "LangChain chunks": [AIMessageChunk(piece, id="lc_run--1") for piece in pieces],
        "OpenAI SDK chunks": [ChatCompletionChunk.construct(**document) for document in documents],
    }
    for name, chunks in kinds.items():
        yield f"guard, {name}", lambda c=chunks: consume(source(c)), lambda c=chunks: consume(guard(source(c))), 1
    yield "guard_sync, strings", lambda: consume_sync(iter(pieces)), lambda: consume_sync(guard_sync(pieces)), 1
    yield (
        "retry_stream, strings",
        lambda: consume(source(pieces)),
        lambda: consume(retry_stream(lambda _: source(pieces))),
        1,
    )

    def resumable(sampling):
        sampling.messages([])
        return source(pieces)

    yield (
        "retry_stream, strings, resuming",
        lambda: consume(source(pieces)),
        lambda: consume(retry_stream(resumable)),
        1,
    )
