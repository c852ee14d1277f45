"""The interface of `Detector`: verdicts, settings, further rules and bad input."""

import json
import logging
import re
import tracemalloc
from random import Random

import pytest

from antiloop import Detector, Loop, Policy
from antiloop._detection.text.signals import NAMES
from benchmarks.detection.generated.loops import LOOPS
from benchmarks.detection.generated.outputs import body

INTRO = "The ferry timetable changed in March, so the early crossing now leaves from the north pier.\n\n"
SENTENCE = "I will confirm the departure time with the harbour office. "


def counting(size):
    return "".join(f"Day {n} brings the running total to {n * 7}.\n" for n in range(size // 30))[:size]


def numbered(*lines):
    return "".join(f"{n}. {lines[n % len(lines)]}\n" for n in range(1, 400))


def test_a_loop_says_what_repeated_and_where():
    text = INTRO + SENTENCE * 40
    loop = Detector().feed(text)
    assert (loop.kind, loop.onset, loop.period, loop.sample) == ("exact_repeat", len(INTRO), len(SENTENCE), SENTENCE)
    assert loop.repeats == (loop.detected_at - loop.onset) // loop.period
    assert loop.detected_at < len(INTRO) + 800


def test_a_loop_names_the_signals_or_the_rule_that_decided_it():
    verdict, _, signals = Detector().feed(INTRO + SENTENCE * 40).reason.partition(", mostly from ")
    assert re.fullmatch(r"(quick|patient) score [0-9.]+ over [0-9.]+", verdict)
    assert len(set(signals.split(", ")) & set(NAMES)) == 3
    assert Detector().feed(INTRO + " " * 3000).reason == "only whitespace for 1,000 characters"


def test_a_near_repeat_that_opens_with_a_run_has_a_real_period():
    rng = Random(0)
    text = INTRO + "".join("o" * rng.randint(20, 30) + rng.choice(["h no, ", "h dear, ", "ps, "]) for _ in range(300))
    loop = Detector().feed(text)
    assert loop.kind == "near_repeat"
    assert 8 <= loop.period < 200
    assert len(INTRO) <= loop.onset + loop.period < len(INTRO) + 200


def test_the_same_loop_comes_back_whatever_follows():
    detector = Detector()
    loop = detector.feed(SENTENCE * 40)
    assert loop is not None
    assert [detector.feed(chunk) is loop for chunk in ("", "x", INTRO * 9)] == [True] * 3


@pytest.mark.parametrize("escape", [str, lambda text: json.dumps(text)[1:-1]], ids=["plain", "escaped"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Check that the ticket office is open."],
        ["Ask the purser about the cabins.", "Look at the weather before you sail."],
        ["请在出发之前再次确认船票上的时间和码头。"],
    ],
    ids=["one line", "two lines", "chinese"],
)
def test_a_counter_keeps_the_useful_part_and_one_copy(lines, escape):
    text = escape(INTRO + numbered(*lines))
    loop = Detector().feed(text)
    one_copy = "".join(numbered(*lines).splitlines(keepends=True)[: len(lines)])
    assert loop.kind == "counter"
    assert text[: loop.onset + loop.period] == escape(INTRO + one_copy)


def test_shuffled_lines_keep_the_useful_part_and_little_else():
    lines = ["Nothing more to say.\n", "That covers the timetable.\n", "Signing off here.\n", "The answer stands.\n"]
    text = INTRO + "".join(Random(0).choices(lines, k=600))
    loop = Detector().feed(text)
    assert loop.kind == "near_repeat"
    assert len(INTRO) - 20 < loop.onset < loop.onset + loop.period < len(INTRO) + 400
    assert loop.sample == text[loop.onset : loop.onset + loop.period]


def test_a_stricter_level_cuts_sooner():
    texts = [INTRO + body(LOOPS[shape], Random(0), 9000) for shape in ("long_cycle", "shuffled", "swapped_words")]
    strict, balanced, lenient = (
        sum(Detector(Policy(sensitivity=level)).feed(text).detected_at for text in texts)
        for level in ("strict", "balanced", "lenient")
    )
    assert strict <= balanced <= lenient
    assert strict < lenient


@pytest.mark.parametrize("cap", [1, 255, 256, 257, 1000, 1024])
@pytest.mark.parametrize("size", [1, 7, 5000])
def test_the_cap_cuts_at_the_first_character_too_many(cap, size):
    text, detector = counting(3000), Detector(Policy(max_chars=cap))
    arrived = next(at + size for at in range(0, len(text), size) if detector.feed(text[at : at + size]))
    assert cap < arrived <= cap + size
    loop = detector.feed("")
    assert (loop.kind, loop.onset, loop.detected_at, loop.period, loop.sample) == ("output_cap", cap, cap + 1, 0, "")
    assert "max_chars" in loop.reason
    assert Detector(Policy(max_chars=cap)).feed(text[:cap]) is None


def test_in_one_chunk_the_earlier_of_loop_and_cap_wins():
    assert Detector(Policy(max_chars=5000)).feed(SENTENCE * 200).kind == "exact_repeat"
    assert Detector(Policy(max_chars=100)).feed(SENTENCE * 200).kind == "output_cap"


class Recorder:
    def __init__(self, answer=None):
        self.chunks, self.answer = [], answer

    def start(self):
        return self

    def feed(self, text):
        self.chunks.append(text)
        return self.answer if "STOP" in text else None


class FailsToStart:
    def start(self):
        raise KeyError("secret")


class FailsToFeed(Recorder):
    def feed(self, text):
        raise KeyError(text)


def test_a_further_rule_gets_every_chunk_and_can_cut():
    own = Loop(kind="stop_word", onset=2, detected_at=6, period=0, repeats=0, sample="")
    rule = Recorder(own)
    detector = Detector(Policy(rules=[rule]))
    assert [detector.feed(chunk) for chunk in ("a", "", "b", "STOP", "c")] == [None, None, None, own, own]
    assert rule.chunks == ["a", "", "b", "STOP"]


def test_further_rules_leave_the_default_verdict_alone():
    text = INTRO + SENTENCE * 40
    detector = Detector(Policy(rules=[Recorder()]))
    assert [detector.feed(character) for character in text][-1] == Detector().feed(text)


@pytest.mark.parametrize(
    ("faulty", "error"), [(FailsToStart(), "KeyError"), (FailsToFeed(), "KeyError"), (Recorder(True), "TypeError")]
)
def test_a_faulty_rule_is_dropped_and_logged_once_without_text(faulty, error, caplog):
    sound = Recorder()
    with caplog.at_level(logging.DEBUG, "antiloop"):
        detector = Detector(Policy(rules=[faulty, sound]))
        assert [detector.feed("secret STOP") for _ in range(3)] == [None] * 3
        assert detector.feed(SENTENCE * 40).kind == "exact_repeat"
    (record,) = caplog.records
    assert (record.name, record.args, record.exc_info) == ("antiloop", (type(faulty).__name__, error), None)
    assert "secret" not in caplog.text
    assert len(sound.chunks) == 4


@pytest.mark.parametrize("chunk", [None, b"text", 7, ["text"]])
def test_only_text_can_be_fed(chunk):
    detector = Detector()
    with pytest.raises(TypeError, match=f"takes a str, not {type(chunk).__name__}"):
        detector.feed(chunk)
    assert detector.feed(SENTENCE * 40) == Detector().feed(SENTENCE * 40)


def test_only_a_policy_is_a_policy():
    with pytest.raises(TypeError, match="policy must be a Policy, not str"):
        Detector("strict")


@pytest.mark.parametrize("odd", ["\x00", "\ud800", "\udfff\ud800", "\\ud83d", "\\u12", "\\", "٣", "\x01"])
def test_odd_characters_neither_break_nor_hide_anything(odd):
    assert Detector().feed(counting(20_000).replace("the", odd)) is None
    assert Detector().feed(INTRO + SENTENCE.replace("the", odd) * 200).kind == "exact_repeat"


def bytes_held(chunks):
    Detector().feed(SENTENCE * 40)
    tracemalloc.start()
    try:
        detector = Detector()
        for chunk in chunks:
            detector.feed(chunk)
        return tracemalloc.get_traced_memory()[0], detector
    finally:
        tracemalloc.stop()


def test_empty_chunks_take_no_memory():
    held, _ = bytes_held([""] * 100_000)
    assert held < 2048


def test_memory_is_bounded_on_wide_text_that_stays_suspicious():
    held, detector = bytes_held([counting(120_000).replace("the", "🙂")])
    assert detector.feed("") is None
    assert held < 1024 * 1024


def test_memory_is_bounded_on_text_that_is_always_new():
    rng = Random(0)
    words = ("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=20)) + rng.choice([" ", ".🙂"]) for _ in range(9_000))
    held, detector = bytes_held(words)
    assert detector.feed("") is None
    assert held < 1024 * 1024


def test_nothing_piles_up_after_the_cut():
    held, _ = bytes_held(f"{SENTENCE * 40}{n}" for n in range(200))
    assert held < 8192
