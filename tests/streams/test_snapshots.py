"""Strings that each hold the whole text so far are read as one text."""

import json
from itertools import accumulate

import pytest
from langchain_core.output_parsers import JsonOutputParser

from antiloop import RepetitionError, guard, guard_sync
from antiloop.testing import ReplayChatModel
from tests.support.protocols import tokens
from tests.support.samples import GOOD, LOOP, PROSE, UNIT, drain


@pytest.mark.parametrize("field", ["title", "body"])
async def test_a_field_of_a_parsed_answer_is_no_loop(field):
    answer = {"title": "Harbour ferries", "body": PROSE + GOOD}
    chain = (ReplayChatModel(outputs=[json.dumps(answer)]) | JsonOutputParser()).pick(field)
    assert (await drain(guard(chain.astream("x"))))[-1] == list(guard_sync(chain.stream("x")))[-1] == answer[field]


def test_a_loop_within_snapshots_is_cut_where_it_would_be_in_tokens():
    errors = []
    for chunks in (tokens(LOOP), accumulate(tokens(LOOP))):
        with pytest.raises(RepetitionError) as cut:
            list(guard_sync(chunks))
        errors.append((cut.value.partial, cut.value.event.onset))
    assert errors[0] == errors[1]


def test_equal_strings_from_elsewhere_are_a_loop_although_a_model_was_called():
    def stream():
        ReplayChatModel(outputs=[GOOD]).invoke("x")
        yield from [UNIT] * 200

    with pytest.raises(RepetitionError):
        list(guard_sync(stream()))


def test_tokens_that_begin_like_snapshots_by_chance_are_still_checked():
    with pytest.raises(RepetitionError) as cut:
        list(guard_sync(["#", "##", "###", "####", *tokens(LOOP)]))
    assert UNIT * 3 in cut.value.partial
