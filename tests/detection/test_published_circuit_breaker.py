import pickle

import pytest
from pydantic import ValidationError

from antiloop.rules import CircuitBreaker


def cut(chunks, **settings):
    return next(filter(None, map(CircuitBreaker(**settings).start().feed, chunks)), None)


def suite(names, header="it('{}', () => {{"):
    return [f"{header.format(name)}\n  check({index});\n" for index, name in enumerate(names)]


@pytest.mark.parametrize("split", [list, lambda text: [text]])
def test_fewer_than_three_distinct_among_ten_lines_cut(split):
    loop = cut(split("Title\n" + "ping\npong\n" * 9))
    assert (loop.kind, loop.onset, loop.period, loop.detected_at) == ("repeated_lines", 6, 10, 56)
    assert (loop.repeats, loop.sample) == (5, "ping\n")


def test_the_line_check_waits_for_ten_lines():
    assert cut(["same\n"] * 9) is None
    assert cut(["same\n"] * 10).kind == "repeated_lines"


def test_three_distinct_lines_pass():
    assert cut(["a\nb\nc\n" * 20]) is None


def test_more_than_ten_headers_are_needed():
    assert cut(suite(["adds"] * 10)) is None
    loop = cut(suite(["adds"] * 11))
    assert (loop.kind, loop.sample, loop.repeats) == ("repeated_tests", "it('adds'", 11)


def test_over_three_headers_per_distinct_one_are_needed():
    assert cut(suite("abcd" * 3)) is None
    assert cut("".join(suite("abcd" * 3 + "a")), max_repeated_share=1).kind == "repeated_tests"


def test_the_header_pattern_is_a_setting():
    tests = suite(["adds"] * 11, "def test_{}():")
    assert cut(tests) is None
    assert cut(tests, header_pattern=r"def test_\w+").sample == "def test_adds"
    assert cut(suite(["adds"] * 11), header_pattern=None) is None


def test_a_call_of_split_is_no_header():
    assert cut(suite([","] * 20, "line.split('{}')")) is None


def test_over_seventy_percent_of_a_hundred_tokens_repeated_cut():
    assert cut(f" w{index % 30}" for index in range(500)) is None
    tokens = [f" w{index % 29}" for index in range(500)]
    loop = cut(tokens)
    assert (loop.kind, loop.detected_at) == ("repeated_tokens", len("".join(tokens[:100])))


def test_the_cap_counts_tokens_that_have_text():
    assert cut(["a", "", "b", "c"], max_tokens=3) is None
    loop = cut(["a", "b", "c", "de"], max_tokens=3)
    assert (loop.kind, loop.onset, loop.detected_at) == ("output_cap", 3, 5)


@pytest.mark.parametrize("token", ["it('{}')\n", "{} "])
def test_memory_is_bounded(token):
    watcher = CircuitBreaker().start()
    assert not any(watcher.feed(token.format(index)) for index in range(20_000))
    assert len(pickle.dumps(watcher)) < 50_000


@pytest.mark.parametrize(
    "setting", [{"header_pattern": "it("}, {"max_repeated_share": 70}, {"min_distinct_lines": 11}, {"max_tokens": 0}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValidationError, match=next(iter(setting))):
        CircuitBreaker(**setting)
