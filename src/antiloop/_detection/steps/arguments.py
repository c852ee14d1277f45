"""Tell the arguments that say what a call is about from those that only tune it.

Numbered files and a growing timeout look alike, so only names that are known to tune a call are set aside.
"""

import re
from typing import Any

from antiloop._detection.steps.outcome import Outcome

_LONGEST_COMMAND = 500
_LONGEST_ACKNOWLEDGEMENT = 80
# From here on a number is a date, a time or an id.
_LARGEST_EXTENT = 10_000_000

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_BOOKKEEPING = re.compile(r"\b(?:timeout|retry|retries|tries|attempts?|nonce|cache ?bust\w*)\b")
_REMARK = re.compile(r"reason|reasoning|explanation|thought|rationale|justification|trace id")
_EXTENT = re.compile(
    r"\b(?:limit|max\w*|top|count|depth|length|lines|chars|bytes|results|context|window|verbos\w+|wait|delay|offset"
    r"|skip|end|iteration|counter|(?:batch|buffer|chunk) size)\b"
)
_PAGE = re.compile(r"\b(?:page|start|cursor)\b")
_SUBJECT = re.compile(r"\b(?:id|port|price|year|month|week|day|hour|date)\b")
_SETTING_IN_TEXT = re.compile(
    r"(\b(?:timeout|limit|attempt|retry|retries|sleep|max[-_]?[a-z]*|(?:head|tail|log) -n?)[ =:#]{0,2}| -[ABC] ?)\d+",
    re.IGNORECASE,
)
_READS = re.compile(r"\b(?:read|get|list|fetch|view|search|grep|find|query|tail|cat)\b")
_WRITES = re.compile(r"\b(?:set|write|add|append|insert|update|edit|replace|patch|delete|remove|create|put|upload)\b")
# Doing these again is how they are used, and their answer says nothing about the effect.
_REPEATABLE = re.compile(r"\b(?:sleep|wait|poll|scroll|press|keypress|next|undo)\b")
_REPEATABLE_ACTION = re.compile(r'\bsleep \d|"action": "(?:wait|scroll|key|press)')


def is_repeatable(tool: str, args_text: str) -> bool:
    """Whether the call is meant to be made many times in a row, as waiting and scrolling are."""
    return bool(_REPEATABLE.search(_words(tool)) or _REPEATABLE_ACTION.search(args_text, 0, _LONGEST_COMMAND))


def essential_arguments(tool: str, args: object, result: str, outcome: Outcome) -> object:
    """The arguments without those whose change, given this result, is no new attempt."""
    if _is_acknowledged(_words(tool), result, outcome):
        # Every write is answered alike, so nearly any argument may be what tells two of them apart.
        return _without_bookkeeping(args) if isinstance(args, dict) else args
    return _without_tuning(args, outcome)


def _is_acknowledged(tool: str, result: str, outcome: Outcome) -> bool:
    if outcome.failed:
        return False
    terse = outcome in (Outcome.DATA, Outcome.WAITING) and len(result) <= _LONGEST_ACKNOWLEDGEMENT
    return bool(_WRITES.search(tool)) or ((terse or outcome is Outcome.DONE) and not _READS.search(tool))


def _without_bookkeeping(args: dict[Any, object]) -> dict[Any, object]:
    return {name: value for name, value in args.items() if not _BOOKKEEPING.search(_words(name))}


def _without_tuning(value: object, outcome: Outcome) -> object:
    if isinstance(value, str) and len(value) <= _LONGEST_COMMAND:
        return _SETTING_IN_TEXT.sub(r"\1", " ".join(value.split()).rstrip(" .!?"))
    if not isinstance(value, dict):
        return value
    return {
        name: _without_tuning(item, outcome)
        for name, item in _without_bookkeeping(value).items()
        if not _is_extent(_words(name), item, outcome) and not (len(value) > 1 and _REMARK.fullmatch(_words(name)))
    }


def _is_extent(name: str, value: object, outcome: Outcome) -> bool:
    if isinstance(value, str) and value.isdecimal():
        value = float(value)
    if not isinstance(value, int | float) or value >= _LARGEST_EXTENT or _SUBJECT.search(name):
        return False
    if _PAGE.search(name):
        return outcome is not Outcome.NO_MATCH  # searching page after page is work
    return bool(_EXTENT.search(name))


def _words(name: object) -> str:
    """`maxResults` and `max_results` as `max results`."""
    return " ".join(_WORD.findall(str(name))).lower()
