"""Tell the arguments that say what a call is about from those that only tune it.

Numbered files and a growing timeout look alike, so only names that are known to tune a call are set aside.
"""

import re
from typing import Any

from antiloop._detection.steps.outcome import Outcome

_LONGEST_COMMAND = 500
_LONGEST_ACKNOWLEDGEMENT = 80
# From here on a number is a date, a time or an id.
_LARGEST_AMOUNT = 10_000_000

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_BOOKKEEPING = re.compile(r"\b(?:timeout|retry|retries|tries|attempts?|nonce|cache ?bust\w*)\b")
_REMARK = re.compile(r"reason|reasoning|explanation|rationale|justification|trace id")
_LIMIT = re.compile(r"\b(?:limit|max\w*|top|depth|context|verbos\w+|wait|yield|delay|(?:batch|buffer|page) size)\b")
_RANGE = re.compile(r"\b(?:count|length|lines|chars|bytes|results|window|offset|skip|end|iteration|counter)\b")
_PAGE = re.compile(r"\b(?:page|start|cursor)\b")
_SUBJECT = re.compile(r"\b(?:id|port|price|year|month|week|day|hour|date)\b")
_SETTING_IN_TEXT = re.compile(
    r"(\b(?:timeout|limit|attempt|retry|retries|sleep|max[-_]?[a-z]*|(?:head|tail|log) -n?)[ =:#]{0,2}| -[ABC] ?)\d+",
    re.IGNORECASE,
)
_READS = re.compile(r"\b(?:read|get|list|fetch|view|search|grep|find|query|tail|cat|ls|show|lookup|retrieve|inspect)\b")
_WRITES = re.compile(r"\b(?:set|write|add|append|insert|update|edit|replace|patch|delete|remove|create|put|upload)\b")
# Doing these again is how they are used, and their answer says nothing about the effect.
_REPEATABLE = re.compile(r"\b(?:sleep|wait|poll|scroll|press|keypress|next|undo)\b")
_REPEATABLE_ACTION = re.compile(r'\bsleep \d|"action": "(?:wait|scroll|key|press)')


def is_repeatable(tool: str, args_text: str) -> bool:
    """Whether the call is meant to be made many times in a row, as waiting and scrolling are."""
    return bool(_REPEATABLE.search(_words(tool)) or _REPEATABLE_ACTION.search(args_text, 0, _LONGEST_COMMAND))


def essential_arguments(tool: str, args: object, result: str, outcome: Outcome) -> object:
    """The arguments without those whose change, given this result, is no new attempt."""
    tool = _words(tool)
    if _WRITES.search(tool) and not outcome.failed:
        # Every write is answered alike, so nearly any argument may be what tells two of them apart.
        return _without_bookkeeping(args) if isinstance(args, dict) else args
    terse = outcome in (Outcome.DATA, Outcome.WAITING) and len(result) <= _LONGEST_ACKNOWLEDGEMENT
    if (terse or outcome is Outcome.DONE) and not _READS.search(tool):
        return _without_tuning(args, [_LIMIT])  # it may have acted on that page or offset
    if outcome is Outcome.NO_MATCH:
        return _without_tuning(args, [_LIMIT, _RANGE])  # searching page after page is work
    return _without_tuning(args, [_LIMIT, _RANGE, _PAGE])


def _without_bookkeeping(args: dict[Any, object]) -> dict[Any, object]:
    return {name: value for name, value in args.items() if not _BOOKKEEPING.search(_words(name))}


def _without_tuning(value: object, knobs: list[re.Pattern[str]]) -> object:
    if isinstance(value, str) and len(value) <= _LONGEST_COMMAND:
        return _SETTING_IN_TEXT.sub(r"\1", " ".join(value.split()).rstrip(" .!?"))
    if not isinstance(value, dict):
        return value
    # A stated reason is beside the point only if another text says what the call is about.
    has_subject = sum(isinstance(item, str) for item in value.values()) > 1
    return {
        name: _without_tuning(item, knobs)
        for name, item in _without_bookkeeping(value).items()
        if not _is_knob(_words(name), item, knobs) and not (has_subject and _REMARK.fullmatch(_words(name)))
    }


def _is_knob(name: str, value: object, knobs: list[re.Pattern[str]]) -> bool:
    if isinstance(value, str) and value.isdecimal():
        value = float(value)
    is_amount = isinstance(value, int | float) and value < _LARGEST_AMOUNT
    return is_amount and not _SUBJECT.search(name) and any(knob.search(name) for knob in knobs)


def _words(name: object) -> str:
    """`maxResults` and `max_results` as `max results`."""
    return " ".join(_WORD.findall(str(name))).lower()
