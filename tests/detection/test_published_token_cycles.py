import pickle

import pytest
from pydantic import ValidationError

from antiloop.rules import TokenCycles


def cut(tokens, **settings):
    return next(filter(None, map(TokenCycles(**settings).start().feed, tokens)), None)


@pytest.mark.parametrize(("length", "copies"), [(1, 8), (2, 6), (3, 6), (4, 6)])
def test_cuts_token_ids_at_exactly_the_published_number_of_copies(length, copies):
    loop = cut([99, *list(range(length)) * 20])
    assert (loop.onset, loop.period, loop.repeats, loop.detected_at) == (1, length, copies, 1 + length * copies)


def test_chunks_are_tokens_and_positions_are_characters():
    loop = cut(["Well,", *[" very", "", " good"] * 6])
    assert (loop.kind, loop.onset, loop.period, loop.detected_at) == ("token_cycle", 5, 10, 65)
    assert loop.sample == " very good"


def test_longer_units_need_a_setting():
    assert cut([1, 2, 3, 4, 5] * 20) is None
    assert cut([1, 2, 3, 4, 5] * 20, max_unit=5).sample == "<1><2><3><4><5>"


def test_another_token_starts_the_count_again():
    assert cut([*[0] * 7, 1] * 10) is None


def test_requests_share_no_state():
    rule = TokenCycles()
    first, second = rule.start(), rule.start()
    assert not any(watcher.feed(0) for watcher in [first, second] * 7)
    assert first.feed(0)
    assert rule.start().feed(0) is None


def test_only_the_window_is_kept():
    watcher = TokenCycles().start()
    assert not any(map(watcher.feed, range(10_000)))
    assert len(pickle.dumps(watcher)) < 1000


@pytest.mark.parametrize("setting", [{"identical": 1}, {"window": 23}, {"max_unit": 6}, {"repeats": "6"}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValidationError, match=next(iter(setting))):
        TokenCycles(**setting)
