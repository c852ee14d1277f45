"""What each provider's server sends for a reply: its streamed documents, and its whole response."""

import itertools
import json
import re
from dataclasses import dataclass

TOKEN = re.compile(r" ?\w{1,8}|.", re.DOTALL)
USAGE_IN, USAGE_OUT = 7, 11
END = object()
"""Marks the place in a stream after its last token."""


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    args: str = ""
    """The JSON arguments of a call to `tool`."""
    tool: str = "lookup"
    other_choice: str | None = None
    reasoning_field: str = "reasoning_content"
    delay: float = 0.0
    status: int = 200
    gzip: bool = False
    stall_after: int | None = None
    drop_after: int | None = None
    slow_whole: bool = False
    """Whether a whole response takes as long as its stream would."""
    capped: bool = False
    refusal: str = ""
    copies: int = 1
    """How many times the tool call is made."""
    server: str | None = None
    """The `Server` header."""
    streams: bool | None = None
    """Whether it streams, whatever the request says."""
    streams_usage: bool = True
    """False for a server that ignores `stream_options`."""
    ending: list | None = None
    """Documents that replace everything after the last token of the stream."""
    whole: dict | None = None
    """Replaces the whole response."""


def tokens(text):
    return TOKEN.findall(text)


def chat_stream(reply, body, serial):
    def chunk(delta, index=0, finish=None):
        choice = {"index": index, "delta": delta, "finish_reason": finish}
        return {**envelope, "choices": [choice]}

    envelope = {"id": f"chatcmpl-{serial}", "object": "chat.completion.chunk", "created": 1, "model": body["model"]}
    yield chunk({"role": "assistant", "content": ""})
    for token in tokens(reply.reasoning):
        yield chunk({reply.reasoning_field: token})
    others = iter(tokens(reply.other_choice or ""))
    for token in tokens(reply.text):
        yield chunk({"content": token})
        if other := next(others, None):
            yield chunk({"content": other}, index=1)
    for other in others:
        yield chunk({"content": other}, index=1)
    for token in tokens(reply.refusal):
        yield chunk({"refusal": token})
    for index, call in enumerate(_chat_calls(reply, serial)):
        yield chunk({"tool_calls": [{"index": index, **call, "function": {"name": reply.tool, "arguments": ""}}]})
        for token in tokens(reply.args):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": token}}]})
    yield END
    yield chunk({}, finish=_chat_finish(reply))
    if reply.other_choice is not None:
        yield chunk({}, index=1, finish="stop")
    if body.get("stream_options", {}).get("include_usage") and reply.streams_usage:
        yield {**envelope, "choices": [], "usage": _chat_usage()}
    yield "[DONE]"


def _call_ids(reply, prefix, serial):
    return [f"{prefix}_{serial}{f'_{copy}' * bool(copy)}" for copy in range(reply.copies if reply.args else 0)]


def _chat_calls(reply, serial):
    function = {"name": reply.tool, "arguments": reply.args}
    return [{"id": name, "type": "function", "function": function} for name in _call_ids(reply, "call", serial)]


def _chat_finish(reply):
    return "length" if reply.capped else "tool_calls" if reply.args else "stop"


def _chat_usage():
    return {"prompt_tokens": USAGE_IN, "completion_tokens": USAGE_OUT, "total_tokens": USAGE_IN + USAGE_OUT}


def chat_whole(reply, body, serial):
    texts = [reply.text] if reply.other_choice is None else [reply.text, reply.other_choice]
    choices = [
        {"index": index, "message": {"role": "assistant", "content": text}, "finish_reason": _chat_finish(reply)}
        for index, text in enumerate(texts)
    ]
    others = {"tool_calls": _chat_calls(reply, serial), "refusal": reply.refusal}
    if any(others.values()):
        choices[0]["message"]["content"] = reply.text or None
    others[reply.reasoning_field] = reply.reasoning
    choices[0]["message"] |= {key: value for key, value in others.items() if value}
    envelope = {"id": f"chatcmpl-{serial}", "object": "chat.completion", "created": 1, "model": body["model"]}
    return {**envelope, "choices": choices, "usage": _chat_usage()}


def completions_whole(reply, body, serial):
    choice = {"index": 0, "text": reply.text, "logprobs": None, "finish_reason": _chat_finish(reply)}
    envelope = {"id": f"cmpl-{serial}", "object": "text_completion", "created": 1, "model": body["model"]}
    return {**envelope, "choices": [choice], "usage": _chat_usage()}


def completions_stream(reply, body, serial):
    whole = completions_whole(reply, body, serial)
    for token in tokens(reply.text):
        yield {**whole, "choices": [{**whole["choices"][0], "text": token, "finish_reason": None}], "usage": None}
    yield END
    yield {**whole, "choices": [{**whole["choices"][0], "text": ""}]}
    yield "[DONE]"


def responses_whole(reply, body, serial):
    output = []
    if reply.reasoning:
        content = [{"type": "reasoning_text", "text": reply.reasoning}]
        output.append({"type": "reasoning", "id": f"rs_{serial}", "summary": [], "content": content})
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        output.append(
            {"type": "message", "id": f"msg_{serial}", "role": "assistant", "status": "completed", "content": content}
        )
    for name in _call_ids(reply, "call", serial):
        call = {"type": "function_call", "id": f"fc_{name}", "call_id": name, "name": reply.tool}
        output.append({**call, "arguments": reply.args, "status": "completed"})
    usage = {
        "input_tokens": USAGE_IN,
        "output_tokens": USAGE_OUT,
        "total_tokens": USAGE_IN + USAGE_OUT,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    envelope = {"id": f"resp_{serial}", "object": "response", "created_at": 1, "model": body["model"]}
    settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "text": body.get("text")}
    capped = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}} if reply.capped else {}
    return {**envelope, **settings, "status": "completed", **capped, "output": output, "usage": usage}


def responses_stream(reply, body, serial):
    numbers = itertools.count()
    for event in _responses_events(reply, body, serial):
        yield event if event is END else {**event, "sequence_number": next(numbers)}


def _responses_events(reply, body, serial):
    whole = responses_whole(reply, body, serial)
    yield {"type": "response.created", "response": {**whole, "status": "in_progress", "output": [], "usage": None}}
    deltas = {
        "reasoning": ("reasoning_text", reply.reasoning, {"content": []}),
        "message": ("output_text", reply.text, {"content": []}),
        "function_call": ("function_call_arguments", reply.args, {"arguments": ""}),
    }
    for index, item in enumerate(whole["output"]):
        name, text, emptied = deltas[item["type"]]
        where = {"output_index": index, "item_id": item["id"], "content_index": 0}
        yield {"type": "response.output_item.added", "output_index": index, "item": {**item, **emptied}}
        if item["type"] == "message":
            yield {"type": "response.content_part.added", **where, "part": {**item["content"][0], "text": ""}}
        for token in tokens(text):
            yield {"type": f"response.{name}.delta", **where, "delta": token, "logprobs": []}
        if item is whole["output"][-1]:
            yield END
        if item["type"] == "message":
            yield {"type": "response.output_text.done", **where, "text": text, "logprobs": []}
            yield {"type": "response.content_part.done", **where, "part": item["content"][0]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{whole['status']}", "response": whole}


def anthropic_whole(reply, body, serial):
    content = []
    if reply.reasoning:
        content.append({"type": "thinking", "thinking": reply.reasoning, "signature": "signed"})
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    for name in _call_ids(reply, "toolu", serial):
        content.append({"type": "tool_use", "id": name, "name": reply.tool, "input": _parsed(reply.args)})
    envelope = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "model": body["model"]}
    usage = {"input_tokens": USAGE_IN, "output_tokens": USAGE_OUT}
    reason = "max_tokens" if reply.capped else "tool_use" if reply.args else "end_turn"
    return {**envelope, "content": content, "stop_reason": reason, "usage": usage}


def _parsed(args):
    """Servers that send arguments as an object send none of those that the token limit has torn."""
    try:
        return json.loads(args)
    except ValueError:
        return {}


def anthropic_stream(reply, body, serial):
    whole = anthropic_whole(reply, body, serial)
    yield {"type": "message_start", "message": {**whole, "content": [], "stop_reason": None}}
    deltas = {
        "thinking": ("thinking_delta", "thinking", reply.reasoning, {"thinking": "", "signature": ""}),
        "text": ("text_delta", "text", reply.text, {"text": ""}),
        "tool_use": ("input_json_delta", "partial_json", reply.args, {"input": {}}),
    }
    for index, block in enumerate(whole["content"]):
        kind, key, text, emptied = deltas[block["type"]]
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **emptied}}
        for token in tokens(text):
            yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: token}}
        if block["type"] == "thinking":
            signature = {"type": "signature_delta", "signature": block["signature"]}
            yield {"type": "content_block_delta", "index": index, "delta": signature}
        if block is whole["content"][-1]:
            yield END
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]}
    yield {"type": "message_stop"}


def _ollama(body, reply=None, **message):
    if "prompt" in body:
        parts = {"response": message.pop("content", ""), **message}
    else:
        parts = {"message": {"role": "assistant", "content": "", **message}}
    document = {"model": body["model"], **parts, "done": reply is not None}
    counts = {"prompt_eval_count": USAGE_IN, "eval_count": USAGE_OUT}
    return {**document, "done_reason": "length" if reply.capped else "stop", **counts} if reply else document


def _ollama_calls(reply):
    return [{"function": {"name": reply.tool, "arguments": _parsed(reply.args)}}] * (reply.copies if reply.args else 0)


def ollama_whole(reply, body, serial):
    others = {"thinking": reply.reasoning, "tool_calls": _ollama_calls(reply)}
    return _ollama(body, reply, content=reply.text, **{key: value for key, value in others.items() if value})


def ollama_stream(reply, body, serial):
    for token in tokens(reply.reasoning):
        yield _ollama(body, thinking=token)
    for token in tokens(reply.text):
        yield _ollama(body, content=token)
    for call in _ollama_calls(reply):
        yield _ollama(body, tool_calls=[call])
    yield END
    yield _ollama(body, reply)


def _gemini(parts, serial, reply=None):
    candidate = {"content": {"role": "model", "parts": parts}}
    document = {"candidates": [candidate], "responseId": f"gemini-{serial}", "modelVersion": "gemini"}
    if reply:
        candidate["finishReason"] = "MAX_TOKENS" if reply.capped else "STOP"
        counts = {"promptTokenCount": USAGE_IN, "candidatesTokenCount": USAGE_OUT}
        document["usageMetadata"] = {**counts, "totalTokenCount": USAGE_IN + USAGE_OUT}
    return document


def _gemini_calls(reply):
    return [{"functionCall": {"name": reply.tool, "args": _parsed(reply.args)}}] * (reply.copies if reply.args else 0)


def gemini_whole(reply, body, serial):
    parts = [{"text": reply.reasoning, "thought": True}, {"text": reply.text}]
    return _gemini([*(part for part in parts if part["text"]), *_gemini_calls(reply)], serial, reply)


def gemini_stream(reply, body, serial):
    for token in tokens(reply.reasoning):
        yield _gemini([{"text": token, "thought": True}], serial)
    for token in tokens(reply.text):
        yield _gemini([{"text": token}], serial)
    for call in _gemini_calls(reply):
        yield _gemini([call], serial)
    yield END
    yield _gemini([{"text": ""}], serial, reply)


def _with_ending(stream):
    def documents(reply, body, serial):
        for document in stream(reply, body, serial):
            if document is not END:
                yield document
            elif reply.ending is not None:
                yield from reply.ending
                return

    return documents


ENDPOINTS = {
    "/chat/completions": (_with_ending(chat_stream), chat_whole),
    "/completions": (_with_ending(completions_stream), completions_whole),
    "/responses": (_with_ending(responses_stream), responses_whole),
    "/messages": (_with_ending(anthropic_stream), anthropic_whole),
    "/api/chat": (_with_ending(ollama_stream), ollama_whole),
    "/api/generate": (_with_ending(ollama_stream), ollama_whole),
    "enerateContent": (_with_ending(gemini_stream), gemini_whole),
}


def frame(document, path):
    data = document if isinstance(document, str) else json.dumps(document)
    if "/api/" in path:
        return f"{data}\n".encode()
    name = f"event: {document['type']}\n" if "type" in document else ""
    return f"{name}data: {data}\n\n".encode()
