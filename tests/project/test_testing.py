from langchain_core.messages import AIMessage
from pydantic import BaseModel

from antiloop.testing import ReplayChatModel


def test_outputs_are_replayed_in_order_and_the_last_repeats():
    model = ReplayChatModel(outputs=["one\n灯台", ["t", "wo"]])
    assert [model.invoke(prompt).text for prompt in "abc"] == ["one\n灯台", "two", "two"]
    assert [chunk.text for chunk in model.stream("d") if chunk.text] == ["t", "wo"]
    assert [(call.messages[0].text, call.finished) for call in model.calls] == [(prompt, True) for prompt in "abcd"]


def test_tool_calls_and_reasoning_are_replayed():
    class Tide(BaseModel):
        metres: float

    call = {"name": "Tide", "args": {"metres": 4.5}, "id": "1"}
    model = ReplayChatModel(
        outputs=[AIMessage("", tool_calls=[call], additional_kwargs={"reasoning_content": "Hm, so."})]
    )
    assert model.with_structured_output(Tide).invoke("x") == Tide(metres=4.5)
    assert model.invoke("x").additional_kwargs["reasoning_content"] == "Hm, so."
