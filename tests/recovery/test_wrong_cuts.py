"""A wrong cut costs tokens, never content."""

from dataclasses import replace

import openai
import pytest
from langchain_core.output_parsers import StrOutputParser

from antiloop import DetectorService, Ladder, Policy, RepetitionError, Sampling, retry_stream_sync, retry_sync
from antiloop.langchain import with_loop_retry
from antiloop.testing import ReplayChatModel
from tests.support.protocols import Reply
from tests.support.samples import ATTEMPTS, GOOD, LOOP, MODELS, PROSE, drain, quoted_in, temperature_of, turns_of

CHORUS = "Row, row, row the boat, gently down the stream.\n"
SONG = f"Here is the song.\n{CHORUS * 30}That is all of it."


def singing(text=SONG, **settings):
    """A model that writes `text` when greedy, and gets its last line wrong when it is not."""

    def choose(body):
        turns = turns_of(body)
        whole = text.replace("all of it", "awl uv it") if temperature_of(body) else text
        said = next((said for role, said in turns if role == "assistant"), "")
        quote = quoted_in(turns[-1][1])
        return Reply(quote + whole[len(said) :], **settings)

    return choose


@pytest.mark.parametrize("header", ["llama.cpp", None], ids=["prefix", "instruction"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_repetition_that_comes_back_is_returned_as_it_would_have_been(
    streamed, header, any_model, server, service
):
    server.choose = singing(server=header)
    chain = with_loop_retry(any_model | StrOutputParser(), service=service)
    assert ("".join(await drain(chain.astream("x"))) if streamed else await chain.ainvoke("x")) == SONG
    assert [temperature_of(body) for body in server.bodies] == [0, 0.8, 0]
    assert "penalty" not in str(server.bodies) and "repeat" not in str(server.bodies)


def test_the_same_without_http():
    model = ReplayChatModel(outputs=[SONG])
    assert with_loop_retry(model).invoke("x").text == SONG
    assert [call.temperature for call in model.calls] == [0, 0.8, 0]
    assert retry_sync(lambda sampling: SONG, sampling=Sampling(temperature=0)) == SONG


async def test_arguments_that_come_back_are_intended(chat, server):
    arguments = '{"lyrics": "%s"}' % ("Row, row, row the boat, gently down the stream. " * 30)
    server.script(Reply(args=arguments))
    assert (await with_loop_retry(chat).ainvoke("x")).tool_calls[0]["args"]["lyrics"].count("boat") == 30


@pytest.mark.parametrize("reply", [Reply(LOOP), Reply(CHORUS * 30, capped=True)], ids=["endless", "capped"])
async def test_text_that_is_still_repeating_is_never_accepted(reply, chat, server):
    server.script(replace(reply, delay=0.0002))
    with pytest.raises(RepetitionError) as cut:
        await with_loop_retry(chat).ainvoke("x")
    lengths = [len(attempt.text) for attempt in cut.value.attempts]
    assert len(lengths) == ATTEMPTS
    assert lengths[0] < lengths[2] < lengths[0] + 4200


def test_a_later_loop_in_an_accepted_answer_is_still_cut():
    varied = " ".join(f"{number * 7919 % 10007:x}" for number in range(1000))
    model = ReplayChatModel(outputs=[SONG, SONG, f"{SONG}{PROSE}{varied}{LOOP}", GOOD])
    assert with_loop_retry(model).invoke("x").text == GOOD
    assert not model.calls[2].finished


def test_max_retries_bounds_the_attempt_with_patience_too():
    model = ReplayChatModel(outputs=[SONG])
    with pytest.raises(RepetitionError):
        with_loop_retry(model, ladder=Ladder(max_retries=1)).invoke("x")
    assert len(model.calls) == 2


def test_a_limit_on_length_is_never_taken_as_a_wrong_cut():
    with pytest.raises(RepetitionError, match="output_cap"):
        retry_sync(lambda _: GOOD, service=DetectorService(Policy(max_chars=20)))


def test_no_default_step_asks_for_less_or_has_a_growing_penalty():
    assert {(step.instruction, step.frequency_penalty, step.max_tokens) for step in Ladder().steps} == {(None,) * 3}
    assert Ladder().steps[0].model_dump(exclude_defaults=True).keys() == {"temperature"}


@pytest.mark.parametrize("header", ["llama.cpp", None], ids=["prefix", "instruction"])
@pytest.mark.parametrize(
    "start", [CHORUS * 30, "桟橋に係留してはいけません。" * 70, "0," * 1900, f"{CHORUS}{PROSE}{CHORUS * 30}"], ids=len
)
@pytest.mark.parametrize("temperature", [0, None])
def test_an_answer_that_goes_on_as_it_began_loses_no_copy(start, temperature, header, server):
    server.choose = singing(f"{start}End.", server=header)
    model = with_loop_retry(MODELS["chat"](server.url, temperature=temperature))
    assert "".join(chunk.text for chunk in model.stream("x")) == f"{start}End."
    assert len(server.requests) > 1


def test_a_greedy_stream_is_asked_from_the_start_and_else_goes_on_from_its_prefix(server):
    def choose(body):
        is_replay = len(server.requests) == 2
        return Reply(GOOD) if is_replay else singing(server="llama.cpp")(body)

    server.choose = choose
    model = with_loop_retry(MODELS["chat"](server.url, temperature=0))
    assert "".join(chunk.text for chunk in model.stream("x")) == SONG
    assert [turns_of(body)[-1][0] for body in server.bodies] == ["user", "assistant", "user", "assistant"]


def test_retry_stream_flags_every_prefix(server):
    def open_stream(sampling):
        messages = sampling.messages([{"role": "user", "content": "x"}])
        return client.chat.completions.create(messages=messages, stream=True, **sampling.kwargs())

    server.choose = singing(server="vllm")
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        list(retry_stream_sync(open_stream, sampling=Sampling(model="m")))
    assert [body.get("continue_final_message") for body in server.bodies] == [None, True, True]
