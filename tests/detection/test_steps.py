import pickle
import random
from datetime import date
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from antiloop import Policy
from antiloop._detection.loop import SAMPLE_LIMIT
from antiloop._detection.prompt_text import value_of
from antiloop._detection.steps import StepDetector, find_step_loop
from antiloop._detection.steps.history import MEMORY, NEAR

GREP = ("grep", {"pattern": "rates"}, "no matches")


def first_loop(steps, prompt=None, **policy):
    detector = StepDetector(Policy(**policy), prompt=prompt)
    return next(filter(None, (detector.observe(*step) for step in steps)), None)


def cycle(length, result="text"):
    return [("read", {"path": f"file{n}"}, result) for n in range(length)]


class Plain:
    def __init__(self, value):
        self.value = value


class Opaque:
    __slots__ = ()


class Broken:
    def __repr__(self):
        raise RuntimeError("closed")


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"inner": value}
    return value


def circular():
    value = []
    value.append(value)
    return value


def test_the_loop_counts_steps_and_describes_the_call():
    loop = first_loop([*cycle(2), *[GREP] * 9])
    assert (loop.kind, loop.onset, loop.detected_at, loop.period, loop.repeats) == ("repeated_call", 2, 6, 1, 4)
    assert loop.sample == 'grep({"pattern": "rates"}) -> no matches'
    assert loop.reason == "4 steps, 1 of them different, had the same results"


@pytest.mark.parametrize(("length", "steps"), [(2, 5), (3, 8), (8, 18), (12, 26), (40, 85)])
def test_a_cycle_is_flagged_early_in_its_third_round(length, steps):
    loop = first_loop([GREP, *cycle(length, "long " * 50) * 3])
    assert (loop.kind, loop.onset, loop.period, loop.detected_at) == ("call_cycle", 1, length, 1 + steps)
    assert len(loop.sample) < SAMPLE_LIMIT
    assert [line.split(" -> ")[0] for line in loop.sample.splitlines()] == [
        f'read({{"path": "file{n}"}})' for n in range(min(length, 8))
    ]


def test_the_same_loop_is_returned_from_then_on():
    detector = StepDetector()
    loop = [detector.observe(*GREP) for _ in range(4)][-1]
    assert loop is not None
    assert detector.observe("other", {}, "new") is loop


def test_json_arguments_equal_the_dict():
    spellings = [{"a": 1, "b": [2]}, '{"b":[2],"a":1}', '{ "a": 1, "b": [ 2 ] }']
    assert first_loop(("get", args, "same") for args in spellings * 2).kind == "repeated_call"


@pytest.mark.parametrize(("sensitivity", "steps"), [("strict", 3), ("balanced", 4), ("lenient", 6)])
def test_sensitivity(sensitivity, steps):
    assert first_loop([GREP] * 20, sensitivity=sensitivity).detected_at == steps


@pytest.mark.parametrize(
    ("tool", "result", "steps"),
    [
        ("get", "403 forbidden", 3),
        ("send", "sent", 4),
        ("get", "403 forbidden, request {n}", 6),
        ("get", "a page, took {n} ms", 8),
        ("get", "HTTP 503", 9),
        ("job_status", "a page", 12),
        ("click", "ok", 16),
        ("scroll", "ok", 24),
        ("get", "pending", 24),
    ],
)
def test_the_more_a_result_may_hide_the_more_copies_it_takes(tool, result, steps):
    assert first_loop((tool, {"id": 1}, result.format(n=n)) for n in range(30)).detected_at == steps


@pytest.mark.parametrize(("changes", "copies"), [(1, 8), (2, 12), (9, 24)])
def test_each_changed_answer_buys_a_little_patience(changes, copies):
    steps = [("get", {"id": 1}, f"at depot {min(n, changes)}") for n in range(40)]
    assert first_loop(steps).detected_at == changes + copies


def invoices(customers):
    return [
        ("bill", {"customer": customer, "memo": f"order {n}", "cents": n}, f"Booked as order {n}")
        for n, customer in enumerate(customers)
    ]


def test_tool_keys_say_which_calls_are_the_same():
    assert first_loop(invoices("a" * 9)) is None
    loop = first_loop(invoices("a" * 9), tool_keys={"bill": ["customer"]})
    assert (loop.kind, loop.detected_at) == ("repeated_call", 4)
    assert first_loop(invoices("abcdefghi"), tool_keys={"bill": ["customer"]}) is None


def test_a_key_is_never_taken_for_tuning():
    steps = [("get", {"id": 1, "limit": n}, "a page") for n in range(20)]
    assert first_loop(steps).kind == "creeping_argument"
    assert first_loop(steps, tool_keys={"get": ["id", "limit"]}) is None


def test_a_misspelt_key_does_not_make_all_calls_equal():
    steps = [("bill", {"customer": n}, "ok") for n in range(30)]
    assert first_loop(steps, tool_keys={"bill": ["costumer"]}) is None
    assert first_loop(steps, tool_keys={"bill": []}).detected_at == 4


def test_step_detection_can_be_switched_off():
    detector = StepDetector(Policy(steps=False))
    assert not any(detector.observe(*GREP) for _ in range(30))
    assert find_step_loop([GREP] * 30, Policy(steps=False), None) is None


TEST = ("shell", {"command": "pytest checkout"}, "3 passed")


@pytest.mark.parametrize(
    ("prompt", "allowed"),
    [
        ("Run it 20 times.", 20),
        ("Run it twenty-five times", 25),
        ("Do a dozen more runs.", 12),
        ("Repeat it 15x", 15),
        ("Führe den Test 14 Mal aus.", 14),
        ("テストを13回実行して", 13),
        ("Take 9 measurements.", 9),
        ("Make 35 checkout purchases.", 35),
        ("Try every 30 seconds for five minutes.", 11),
        ("Run pytest 20 times. " + "Background. " * 90_000, 20),
        ("Fix it.", 3),
        ("Order 4711 is late, it cost $50 and took 20 minutes in version 1.30 of 2026.", 3),
        ("Summarise these 200 tickets.", 3),
        ("The bell rang 90 times. " + "Background. " * 900, 3),
    ],
    ids=lambda value: str(value)[:30],
)
def test_repetition_passes_up_to_the_amount_that_the_prompt_asks_for(prompt, allowed):
    assert first_loop([TEST] * 40, prompt).detected_at == allowed + 1


def test_the_amount_counts_rounds_of_a_cycle_since_the_last_other_work():
    steps = [TEST, ("edit", {"text": "x"}, "ok"), *[TEST, ("shell", {"command": "reset"}, "clean")] * 12]
    assert first_loop(steps, "Run it 10 times").detected_at == 2 + 22


def test_asking_for_things_does_not_ask_for_failures():
    assert first_loop([("create_user", {}, "Error: bad token")] * 9, "Create 50 users").detected_at == 3


def test_an_amount_beyond_the_memory_is_still_counted():
    steps, prompt = [TEST] * (MEMORY + 11), f"Run it {MEMORY + 10} times"
    assert first_loop(steps, prompt).detected_at == len(steps)
    assert find_step_loop(steps[:-1], Policy(), prompt) is None
    assert find_step_loop(steps, Policy(), prompt)[0].detected_at == len(steps)


def test_the_prompt_is_fetched_once_and_only_near_a_flag():
    prompt = Mock(return_value="Run it 9 times")
    assert first_loop([*cycle(20), *[TEST] * 3], prompt) is None
    assert find_step_loop(cycle(20), Policy(), prompt) is None
    prompt.assert_not_called()
    assert first_loop([TEST] * 20, prompt).detected_at == 10
    prompt.assert_called_once_with()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: StepDetector("strict"), "policy must be a Policy, not str"),
        (
            lambda: StepDetector(prompt=["hello"]),
            "prompt must be a str, a function that returns one, or None, not list",
        ),
        (lambda: first_loop([GREP] * 4, lambda: 3), "prompt function must return a str, got int"),
        (lambda: StepDetector().observe(None, {}, ""), "tool must be the tool's name as a str, got NoneType"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse()


def test_a_history_gives_the_loop_at_its_end_and_its_tool():
    loop, tool = find_step_loop([*cycle(3000), *[GREP] * 5], Policy(), None)
    assert (tool, loop.onset, loop.detected_at, loop.repeats) == ("grep", 3000, 3005, 5)
    assert find_step_loop([*[GREP] * 5, *cycle(1)], Policy(), None) is None
    assert find_step_loop([], Policy(), None) is None


@pytest.mark.parametrize("calls", [1, 5000])
def test_few_results_of_a_long_history_are_read(calls):
    read = set()

    class Result:
        def __init__(self, number):
            self.number = number

        def __repr__(self):
            read.add(self.number)
            return f"page {self.number}"

    assert find_step_loop([("get", {"n": n % calls}, Result(n)) for n in range(5000)], Policy(), None) is None
    assert 0 < len(read) <= 2 * NEAR + 2


def test_an_exempt_tool_may_repeat_and_sleep_in_between():
    assert first_loop([GREP] * 40, exempt_tools={"grep"}) is None
    assert first_loop([GREP, ("sleep", {"seconds": 5}, "ok")] * 40, exempt_tools={"grep"}) is None


def test_an_exempt_tool_does_not_hide_the_loop_of_another():
    assert first_loop([GREP, *cycle(1)] * 9, exempt_tools={"grep"}).kind == "call_cycle"


def test_news_from_an_exempt_tool_is_progress():
    steps = [step for new in cycle(30) for step in (new, GREP)]
    assert first_loop(steps, exempt_tools={"read"}) is None


def test_the_slowest_loop_fits_in_the_memory():
    assert find_step_loop(cycle(8, "pending") * 32, Policy(sensitivity="lenient"), None)[0].period == 8


@pytest.mark.parametrize(
    "value",
    [
        None,
        b"\xff",
        "\ud800",
        float("nan"),
        {1: 2, "a": 3},
        {(1, 2): 3},
        {3, "a"},
        date(2026, 1, 1),
        [],
        [{}],
        "[" * 5000,
        Plain(1),
        circular(),
        [{"type": "text", "text": None}],
    ],
    ids=lambda value: type(value).__name__,
)
def test_odd_values_are_compared(value):
    assert first_loop([("get", value, value)] * 12).kind == "repeated_call"


@pytest.mark.parametrize("make", [Opaque, Broken, lambda: nested(5000)])
def test_what_cannot_be_read_counts_as_progress(make):
    assert first_loop(step for _ in range(6) for step in (GREP, ("f", make(), make()))) is None


def test_objects_are_compared_by_content_and_not_by_address():
    assert first_loop(("f", {}, Plain(n)) for n in range(50)) is None


def test_memory_is_bounded():
    detector = StepDetector()
    sizes = []
    for n in range(1000, 1000 + 2 * MEMORY):
        assert detector.observe(f"write{n}", {"text": f"{n}" * 2000}, f"{n}" * 2000) is None
        if n % MEMORY == (1000 - 1) % MEMORY:
            sizes.append(len(pickle.dumps(detector)))
    assert sizes[1] < 1.01 * sizes[0] < MEMORY * 2000


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["limit", "page", "text", "type", "x"]), inner),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.text(), JSON, JSON)
def test_any_step_repeated_for_long_enough_is_a_loop(tool, args, result):
    assert first_loop([(tool, args, result)] * 24).period == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_history_gives_the_same_loop_at_the_same_step_as_a_live_detector(seed):
    choice, detector, steps = random.Random(seed).choice, StepDetector(prompt="Try 5 times"), []
    calls = [("get", {"q": "a"}), ("get", {"q": "a", "limit": 2}), ("sleep", {}), ("edit", {"old": "a b", "new": "c"})]
    results = ["Error: bad input", choice(["ok", "pending", "a page", "Error: bad input"])]
    live = None
    while not live and len(steps) < 25:
        steps.append((*choice(calls[: seed % 4 + 1]), choice(results)))
        live = detector.observe(*steps[-1])
        assert find_step_loop(steps, Policy(), "Try 5 times") == (live and (live, steps[-1][0]))


@pytest.mark.parametrize(
    ("number", "value"),
    [
        ("1,200", 1200),
        ("sixty-four", 64),
        ("two dozen", 24),
        ("hundred and five", 105),
        ("two thousand five hundred", 2500),
        ("two hundred thousand", 200_000),
        ("三百二十一", 321),
        ("十二", 12),
    ],
)
def test_the_value_of_a_number_in_a_prompt(number, value):
    assert value_of(number) == value
