"""What each provider's server sends for a reply: its streamed documents, and its whole response."""

import json
import re
from dataclasses import dataclass

TOKEN = re.compile(r" ?\w{1,8}|.", re.DOTALL)
USAGE_IN, USAGE_OUT = 7, 11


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
    if reply.args:
        function = {"name": reply.tool, "arguments": ""}
        yield chunk({"tool_calls": [{"index": 0, "id": f"call_{serial}", "type": "function", "function": function}]})
        for token in tokens(reply.args):
            yield chunk({"tool_calls": [{"index": 0, "function": {"arguments": token}}]})
    yield chunk({}, finish="tool_calls" if reply.args else "stop")
    if body.get("stream_options", {}).get("include_usage"):
        yield {**envelope, "choices": [], "usage": _chat_usage()}
    yield "[DONE]"


def _chat_usage():
    return {"prompt_tokens": USAGE_IN, "completion_tokens": USAGE_OUT, "total_tokens": USAGE_IN + USAGE_OUT}


def chat_whole(reply, body, serial):
    texts = [reply.text] if reply.other_choice is None else [reply.text, reply.other_choice]
    choices = [
        {"index": index, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        for index, text in enumerate(texts)
    ]
    if reply.args:
        call = {"id": f"call_{serial}", "type": "function", "function": {"name": reply.tool, "arguments": reply.args}}
        choices[0]["message"]["tool_calls"] = [call]
    envelope = {"id": f"chatcmpl-{serial}", "object": "chat.completion", "created": 1, "model": body["model"]}
    return {**envelope, "choices": choices, "usage": _chat_usage()}


def responses_whole(reply, body, serial):
    output = []
    if reply.reasoning:
        content = [{"type": "reasoning_text", "text": reply.reasoning}]
        output.append({"type": "reasoning", "id": "rs_1", "summary": [], "content": content})
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        output.append(
            {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
        )
    if reply.args:
        call = {"type": "function_call", "id": "fc_1", "call_id": f"call_{serial}", "name": reply.tool}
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
    return {**envelope, **settings, "status": "completed", "output": output, "usage": usage}


def responses_stream(reply, body, serial):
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
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": whole}


def anthropic_whole(reply, body, serial):
    content = []
    if reply.reasoning:
        content.append({"type": "thinking", "thinking": reply.reasoning, "signature": "signed"})
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    if reply.args:
        content.append(
            {"type": "tool_use", "id": f"toolu_{serial}", "name": reply.tool, "input": json.loads(reply.args)}
        )
    envelope = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "model": body["model"]}
    usage = {"input_tokens": USAGE_IN, "output_tokens": USAGE_OUT}
    return {**envelope, "content": content, "stop_reason": "tool_use" if reply.args else "end_turn", "usage": usage}


def anthropic_stream(reply, body, serial):
    whole = anthropic_whole(reply, body, serial)
    yield {"type": "message_start", "message": {**whole, "content": [], "stop_reason": None}}
    deltas = {
        "thinking": ("thinking_delta", "thinking", reply.reasoning, {"thinking": ""}),
        "text": ("text_delta", "text", reply.text, {"text": ""}),
        "tool_use": ("input_json_delta", "partial_json", reply.args, {"input": {}}),
    }
    for index, block in enumerate(whole["content"]):
        kind, key, text, emptied = deltas[block["type"]]
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **emptied}}
        for token in tokens(text):
            yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: token}}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]}
    yield {"type": "message_stop"}


def _ollama(body, *, done=False, **message):
    document = {"model": body["model"], "message": {"role": "assistant", "content": "", **message}, "done": done}
    ending = {"done_reason": "stop", "prompt_eval_count": USAGE_IN, "eval_count": USAGE_OUT}
    return {**document, **ending} if done else document


def ollama_whole(reply, body, serial):
    return _ollama(body, done=True, content=reply.text)


def ollama_stream(reply, body, serial):
    for token in tokens(reply.reasoning):
        yield _ollama(body, thinking=token)
    for token in tokens(reply.text):
        yield _ollama(body, content=token)
    if reply.args:
        yield _ollama(body, tool_calls=[{"function": {"name": reply.tool, "arguments": json.loads(reply.args)}}])
    yield _ollama(body, done=True)


def gemini_whole(reply, body, serial):
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": reply.text}]}, "finishReason": "STOP"}]}


def gemini_stream(reply, body, serial):
    for token in tokens(reply.text):
        yield {"candidates": [{"content": {"role": "model", "parts": [{"text": token}]}}]}
    yield gemini_whole(Reply(), body, serial)


ENDPOINTS = {
    "/chat/completions": (chat_stream, chat_whole),
    "/responses": (responses_stream, responses_whole),
    "/messages": (anthropic_stream, anthropic_whole),
    "/api/chat": (ollama_stream, ollama_whole),
    "enerateContent": (gemini_stream, gemini_whole),
}


def frame(document, path):
    data = document if isinstance(document, str) else json.dumps(document)
    if path.endswith("/api/chat"):
        return f"{data}\n".encode()
    name = f"event: {document['type']}\n" if "type" in document else ""
    return f"{name}data: {data}\n\n".encode()
