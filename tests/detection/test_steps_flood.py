"""Duplicate calls within one response."""

from unittest.mock import Mock

import pytest

from antiloop import Policy
from antiloop._detection.steps import CallFlood

INVOICE = ("send_invoice", '{"customer": "acme", "amount": 120}')
WEATHER = ("weather", {"city": "Oslo"})


def first_loop(calls, prompt=None, **policy):
    flood = CallFlood(Policy(**policy), prompt=prompt)
    return next(filter(None, (flood.add(*call) for call in calls)), None)


def batch(length, tool="start_agent"):
    return [(tool, {"task": number}) for number in range(length)]


def test_the_loop_counts_calls_and_describes_them():
    loop = first_loop([*batch(2), *[INVOICE] * 300])
    assert (loop.kind, loop.onset, loop.detected_at, loop.period, loop.repeats) == ("duplicate_calls", 2, 6, 1, 4)
    assert loop.sample == 'send_invoice({"amount": 120, "customer": "acme"})'
    assert loop.reason == "4 calls in one response, of which 1 different"


@pytest.mark.parametrize(("tool", "copies"), [("send", 4), ("weather", 6), ("click", 16), ("roll_die", 24)])
def test_the_more_a_duplicate_costs_the_fewer_it_takes(tool, copies):
    assert first_loop([(tool, {})] * 300).detected_at == copies


@pytest.mark.parametrize("sensitivity", ["strict", "balanced", "lenient"])
def test_three_equal_calls_pass(sensitivity):
    calls = [call for call in batch(20, "send") for _ in range(3)]
    assert first_loop(calls, sensitivity=sensitivity) is None


@pytest.mark.parametrize(("length", "calls"), [(2, 12), (3, 18), (4, 12), (50, 150)])
def test_cycles(length, calls):
    loop = first_loop(batch(length) * 20)
    assert (loop.onset, loop.period, loop.detected_at) == (0, length, calls)


@pytest.mark.parametrize("order", ["aab", "abcbacabcacb", "hahbhc"])
def test_a_few_calls_in_any_order(order):
    assert first_loop([("read", {"path": path}) for path in order * 30]).detected_at <= 60


HEALTHY = {
    "a long batch": batch(1000, "send"),
    "a check after each change": [call for change in batch(100) for call in (change, ("lint", {}))],
    "a batch read before and after": [*batch(30, "read"), ("migrate", {}), *batch(30, "read")],
    "typing": [("press", {"key": key}) for key in "the same few letters come again and again in a sentence" * 2],
    "tickets told apart by their text": [("create_ticket", {"team": "db", "description": str(n)}) for n in range(30)],
    "pages": [("read", {"path": "a", "offset": n}) for n in range(30)],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_responses_pass(name):
    assert first_loop(HEALTHY[name]) is None


def test_spelling_and_captions_do_not_hide_a_duplicate():
    assert first_loop([("send", args) for args in ({"a": 1, "b": 2}, '{"b":2,"a":1}')] * 2).period == 1
    assert first_loop([("shell", {"command": "ls", "description": f"look {n}"}) for n in range(9)]).period == 1


def test_invalid_json_is_compared_as_text():
    assert first_loop([("send", '{"to": "a')] * 9).detected_at == 4
    assert first_loop([("send", f'{{"to": "{n}') for n in range(9)]) is None


def test_what_cannot_be_read_is_a_new_call():
    opaque = type("Opaque", (), {"__slots__": ()})
    assert first_loop([call for _ in range(20) for call in (INVOICE, ("send", {"a": opaque()}))]) is None


def test_tool_keys_say_which_calls_are_the_same():
    calls = [("bill", {"customer": "acme", "memo": n}) for n in range(9)]
    assert first_loop(calls) is None
    assert first_loop(calls, tool_keys={"bill": ["customer"]}).detected_at == 4


def test_an_exempt_tool_may_repeat_but_hides_no_other():
    assert first_loop([WEATHER] * 300, exempt_tools={"weather"}) is None
    assert first_loop([WEATHER, INVOICE] * 300, exempt_tools={"weather"}).detected_at == 8


def test_switching_steps_off_leaves_floods_on():
    assert first_loop([INVOICE] * 9, steps=False).detected_at == 4


@pytest.mark.parametrize(
    ("calls", "prompt", "flagged_at"),
    [
        ([INVOICE], "Send it 20 times.", 21),
        ([INVOICE], "Send acme 200 invoices.", 201),
        ([INVOICE], "Send acme an invoice for 120 dollars.", 4),
        ([INVOICE, WEATHER], "Do both ten times.", 22),
        (batch(6), "Start six agents.", 18),
    ],
)
def test_repetition_passes_up_to_the_amount_that_the_prompt_asks_for(calls, prompt, flagged_at):
    assert first_loop(calls * 300, prompt).detected_at == flagged_at


def test_the_prompt_is_fetched_once_and_only_near_a_flag():
    prompt = Mock(return_value="Send it 9 times")
    assert first_loop([*batch(20), *[INVOICE] * 3], prompt) is None
    prompt.assert_not_called()
    assert first_loop([INVOICE] * 20, prompt).detected_at == 10
    prompt.assert_called_once_with()


def test_the_same_loop_is_returned_from_then_on():
    flood = CallFlood(Policy())
    loop = [flood.add(*INVOICE) for _ in range(4)][-1]
    assert loop is not None
    assert flood.add(*WEATHER) is loop
