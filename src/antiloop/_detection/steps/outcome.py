"""What a tool's result says about progress, and which parts of it are only bookkeeping."""

import re
from enum import Enum, auto

# A result announces its outcome, and carries its ids, at one end. This much of each end is read.
_OUTCOME_EDGE = 200
_MASKED_EDGE = 500


class Outcome(Enum):
    FAILED = auto()
    BUSY = auto()
    """A failure that invites another try."""
    WAITING = auto()
    NO_MATCH = auto()
    EMPTY = auto()
    DONE = auto()
    """An acknowledgement, which reads the same whatever was done."""
    DATA = auto()

    @property
    def failed(self) -> bool:
        return self in (Outcome.FAILED, Outcome.BUSY)


_CLUES = re.compile(
    r"""\b(?=\w)(?:
      (?P<misleading>(?:no|0|without)\ (?:errors?|failures?|failed)|not\ running|running\ (?:\d+\ )?tests?
        |(?:errors?|failures?|failed)\W{1,4}(?:0|null|none|false)|errors?"?:\ ?(?=\[]|""))
    | (?P<FAILED>\w*error|errors|\w*exception|fail(?:ed|ures?|s)?|traceback|fatal|denied|forbidden|unauthori[sz]ed
        |refused|rejected|invalid|cannot|can't|could\ not|couldn't|unable|no\ such|does\ not\ exist|not\ allowed
        |timed\ out|unavailable|exceeded|too\ many\ requests|rate.limit\w*|bad\ (?:gateway|request)
        |(?:ok|success)\W{1,4}false|(?:http|status|code)\W{1,4}[45]\d\d
        |404\ not\ found|exit(?:ed\ with)?\ (?:code|status)\W{1,3}[1-9]\d*)
    | (?P<WAITING>running|pending|queued|waiting|in.progress|processing|building|starting|provisioning|deploying
        |(?:up|down)?loading|still|not\ (?:yet|ready)|yet|eta|remaining|progress|\d+(?=\ ?%))
    | (?P<NO_MATCH>not\ found|no\ match\w*|0\ match\w*)
    | (?P<EMPTY>(?:no|0)\ (?:more|new|results?|rows|items|records|data|output|changes?)|nothing|empty|end\ of|eof)
    | (?P<DONE>ok|done|success\w*|succeeded|saved|written|wrote|updated|edited|created|added|inserted|deleted|removed
        |moved|sent|applied|stored|recorded|accepted)
    )(?!\w)""",
    re.VERBOSE,
)
_BUSY = re.compile(r"\b(?:429|50[234]|timed? ?out|rate.limit|too many|unavailable|temporar|again|retry|busy|refused)")
_EMPTY_COLLECTION = re.compile(r'\[]|{}|{\s*"\w+":\s*\[][^\[]*')

_REQUEST_DETAILS = re.compile(
    r"""\b(?:
      (?:request|req|trace|correlation|span|call)[-_ ]?id\W{1,4}[\w-]+
    | (?:took|in|latency)(?:_ms)?\W{1,4}(?:\d+\.\d+\ ?(?:m?s|sec\w*)|\d+\ ?ms)\b
    | (?:took|latency|duration)(?:_ms)?":\ ?[\d.]+
    )""",
    re.VERBOSE,
)
_IDS_AND_TIMES = re.compile(
    r"""(?<![a-z\d])(?=[a-z\d])(?:
      [0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}
    | \d{4}-\d\d-\d\d(?:t(?=\d))?(?:\d\d:[\d:.]+z?)? | \d\d?:\d\d(?::[\d.,]+)?z?
    | \d+(?:\.\d+)?\ ?(?:ms|s|secs?|seconds?)\b
    | (?:id|request|req|ref|reference|trace|incident|ticket|attempt|try|retry|pid|time|timestamp|ts|retry.after)
      \W{1,4}[a-z_-]*\d[\w.-]*
    | req_\w+
    | (?=[a-z]*\d)[a-z\d]{6,}\b(?!\ (?:bytes|rows|of)\b)(?:\.\d+)? | [a-f]{8,}\b
    )""",
    re.VERBOSE,
)


def outcome_of(result: str) -> Outcome:
    """Judge by the first telling word. An acknowledgement counts only if nothing else is said."""
    if len(result) > 2 * _OUTCOME_EDGE:
        result = f"{result[:_OUTCOME_EDGE]}\n{result[-_OUTCOME_EDGE:]}"
    text = result.strip().lower()
    if _EMPTY_COLLECTION.fullmatch(text):
        return Outcome.EMPTY
    outcome = Outcome.DONE if text in ("", "true") else Outcome.DATA
    for clue in _CLUES.finditer(text):
        if clue.lastgroup and clue.lastgroup != "misleading":
            outcome = Outcome[clue.lastgroup]
            if outcome is not Outcome.DONE:
                break
    return Outcome.BUSY if outcome is Outcome.FAILED and _BUSY.search(text) else outcome


def without_bookkeeping(result: str, outcome: Outcome) -> str:
    """Blank out what differs between two equal answers.

    A fresh id or time is noise in a call that got nowhere. In any other it may be the very news that was asked for.
    """
    if len(result) > 2 * _MASKED_EDGE:
        head, tail = (without_bookkeeping(edge, outcome) for edge in (result[:_MASKED_EDGE], result[-_MASKED_EDGE:]))
        return head + result[_MASKED_EDGE:-_MASKED_EDGE] + tail
    result = _REQUEST_DETAILS.sub("#", result.lower())
    return result if outcome in (Outcome.WAITING, Outcome.DONE, Outcome.DATA) else _IDS_AND_TIMES.sub("#", result)
