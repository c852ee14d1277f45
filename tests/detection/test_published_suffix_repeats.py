import pickle
import random

import pytest
from pydantic import ValidationError

from antiloop.rules import SuffixRepeats

FIRST = SuffixRepeats(check_every=1)
LATER = SuffixRepeats.later_release(check_every=1)


def unit(length):
    return "".join(chr(0x4E00 + index) for index in range(length))


def cut(rule, text):
    return rule.start().feed(text)


@pytest.mark.parametrize(
    ("rule", "period", "copies"),
    [
        *[(FIRST, *row) for row in [(1, 100), (2, 54), (10, 17), (11, 16), (30, 11), (31, 10), (200, 10)]],
        *[(LATER, *row) for row in [(1, 340), (2, 170), (10, 36), (20, 21), (21, 20), (100, 20)]],
    ],
)
def test_cuts_at_exactly_the_published_number_of_copies(rule, period, copies):
    loop = cut(rule, "Intro. " + unit(period) * 400)
    assert (loop.kind, loop.onset, loop.period, loop.repeats) == ("suffix_repeat", 7, period, copies)
    assert (loop.detected_at, loop.sample) == (7 + period * copies, unit(period))


def test_units_are_limited_to_a_tenth_of_the_text_by_default():
    assert cut(SuffixRepeats(repeats=[3], check_every=1), unit(50) * 20).detected_at == 500


def test_a_given_limit_replaces_the_adaptive_one():
    assert cut(SuffixRepeats(repeats=[3], check_every=1, max_period=50), unit(50) * 20).detected_at == 150
    assert cut(SuffixRepeats(max_period=49), unit(50) * 20) is None


def test_the_search_goes_past_nearer_occurrences_of_the_ending():
    long_unit = "first 0123456789 second 0123456789"
    assert cut(FIRST, long_unit * 10).sample == long_unit


def test_128_trailing_whitespace_characters_cut():
    blanks = "".join(random.Random(0).choices(" \t\n", k=128))
    assert cut(FIRST, "Hi" + blanks[:-1]) is None
    loop = cut(FIRST, "Hi" + blanks)
    assert (loop.kind, loop.onset, loop.period) == ("whitespace_flood", 2, 0)
    assert cut(SuffixRepeats(check_every=1, whitespace_limit=None), "Hi" + blanks) is None


@pytest.mark.parametrize(("blank", "needed"), [("\n", 64), ("\r\n", 64), ("\t", 128), (" ", 512)])
def test_the_later_release_weighs_whitespace(blank, needed):
    rule = SuffixRepeats.later_release(check_every=1, repeats=[1000])
    assert cut(rule, "Hi" + blank * (needed - 1)) is None
    assert cut(rule, "Hi" + blank * needed).kind == "whitespace_flood"


def test_the_later_release_allows_gaps_shorter_than_the_unit():
    def with_gaps(length):
        return "".join(chr(0x100 + index) * length + unit(10) for index in range(36))

    assert cut(LATER, with_gaps(9)).repeats == 36
    assert cut(LATER, with_gaps(10)) is None
    assert cut(FIRST, with_gaps(1)) is None


def test_searches_at_the_end_of_the_chunk_that_passes_each_interval():
    watcher = SuffixRepeats.later_release().start()
    assert [bool(watcher.feed("a" * 100)) for _ in range(6)] == [False] * 5 + [True]


def test_a_loop_in_the_middle_of_one_chunk_is_found():
    assert cut(SuffixRepeats(), unit(300) + "ab" * 200 + unit(300)).onset == 300


def test_memory_is_bounded_and_positions_stay_right():
    watcher = SuffixRepeats(window=1000).start()
    text = " ".join(map(str, range(10_000)))
    assert watcher.feed(text) is None
    assert len(pickle.dumps(watcher)) < 2500
    assert watcher.feed("x" * 300).onset == len(text)


@pytest.mark.parametrize("setting", [{"repeats": []}, {"repeats": [1]}, {"max_period": 0}, {"check_every": True}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValidationError, match=next(iter(setting))):
        SuffixRepeats.later_release(**setting)
