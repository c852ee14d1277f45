"""Read a tool call: what identifies it, what only decorates it, and what sort of tool it goes to.

Numbered files and a growing timeout look alike, so an argument is set aside only when its name is known to tune or
caption a call. A name that is not known always counts as part of the work.
"""

import json
import re
from collections.abc import Mapping, Set
from enum import Enum, auto
from functools import lru_cache

from antiloop._detection.policy import Policy
from antiloop._detection.steps.wording import is_prose, words_of

_LONGEST_COMMAND = 500
# From here on a number is a date, a time or an id.
_LARGEST_AMOUNT = 10_000_000


class Role(Enum):
    """What a tool is for, as far as its name and arguments say."""

    PAUSE = auto()
    REPEAT = auto()
    """Meant to be called many times in a row, as scrolling, stepping and drawing from a queue are."""
    HANDOFF = auto()
    """Passes the turn to another agent, or back to the user."""
    THINK = auto()
    SEND = auto()
    """Delivers or stores something, so that the same call again does nothing new, or does harm."""
    WRITE = auto()
    """Changes something, and may change more the second time, as replacing a first occurrence does."""
    INPUT = auto()
    """Acts on a screen or in a game."""
    POLL = auto()
    READ = auto()
    COMMAND = auto()
    OTHER = auto()

    @property
    def writes(self) -> bool:
        return self in (Role.SEND, Role.WRITE)


# The first role with a word in the tool's name wins.
_ROLE_WORDS = {
    Role.PAUSE: "sleep wait pause",
    Role.HANDOFF: "handoff handover transfer.to hand.off final.answer final.response attempt.completion ^finish$",
    Role.THINK: "^think$ ^thought$ ^reflect$ [a-z]*thinking",
    Role.REPEAT: "scroll swipe press keypress next undo redo step advance tick increment decrement zoom pop dequeue "
    "keys? stdin receive claim consume roll flip draw random sample generate",
    Role.SEND: "send post submit pay charge refund notify publish set write save put upload update",
    Role.WRITE: "add append insert edit replace patch delete remove create start spawn launch",
    Role.INPUT: "click tap move walk",
    Role.POLL: "poll status check watch monitor output logs? tail health ping progress job",
    Role.READ: "read get list fetch view search grep find query cat ls show lookup retrieve inspect look screenshot",
}
_ROLES = {role: re.compile(rf"\b(?:{'|'.join(words.split())})\b") for role, words in _ROLE_WORDS.items()}
# `get_post` and `list_updates` read, whatever their other words are.
_READS_FIRST = re.compile(r"(?:get|list|read|fetch|search|find|show|view|lookup|check)\b(?! (?:next|random)\b)")
_ACTION_ROLES = {
    Role.THINK: re.compile(r"^think\b"),
    Role.INPUT: re.compile(r"^(?:\w+_)?(?:click|tap)$"),
    Role.PAUSE: re.compile(r"^(?:wait|sleep)(?:$|\W+\d)|\bsleep[ (]\d"),
    Role.REPEAT: re.compile(r"^(?:scroll|swipe|press|key|next|step|undo)(?![a-z])|\b(?:xdotool|send-keys|keyevent)\b"),
    Role.POLL: re.compile(r"^(?:tail|ps|pgrep|jobs|squeue|kubectl get|docker (?:ps|logs)|gh (?:run|pr checks))\b"),
}
_MANY_GOES = re.compile(r"\b(?:scroll|swipe|press|next|more|page|wait)")
_ONLY_PRINTS = re.compile(r"(?:echo|printf) [^|>;&$`*\n]{0,80}|print\((['\"])[^'\"]{0,80}\1\)")

_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_COMMAND = re.compile(r"\b(?:command|cmd|code|script|sql)$")
_FRAGMENT = re.compile(r"\b(?:old|new|find|search|replace\w*|pattern|regex|selector)\b")
_FILE = re.compile(r"\b(?:path|file|filename)$")
_CAPTION = re.compile(
    r"\b(?:reason\w*|explanation|rationale|justification|description|summary|thoughts?|scratch ?pad|caption|title"
    r"|intent|purpose|goal|note|comment|why)$"
)
_BOOKKEEPING = re.compile(r"\b(?:timeout|retry|retries|tries|attempts?|nonce|cache ?bust\w*|trace id|idempotency)\b")
LIMITS = re.compile(r"\b(?:limit|max\w*|top|depth|context|verbos\w+|wait|yield|delay|(?:batch|buffer|page) size)\b")
RANGES = re.compile(r"\b(?:count|length|lines|chars|bytes|results|window|offset|skip|end|iteration|counter)\b")
PAGES = re.compile(r"\b(?:page|start|cursor)\b")
_SUBJECT = re.compile(r"\b(?:id|port|price|year|month|week|day|hour|date)\b")
_SETTING_IN_TEXT = re.compile(
    r"(\b(?:timeout|limit|attempt|retry|retries|sleep|max[-_]?[a-z]*|(?:head|tail|log) -n?)[ =:#]{0,2}| -[ABC] ?)\d+"
    r"|(?<=sed -n ['\"])\d+,\d+(?=p)",
    re.IGNORECASE,
)
_SHELL_COMMENT = re.compile(r"(?:^|\s)# [^\n'\"]*$", re.MULTILINE)


def as_text(value: object) -> str:
    """Equal values give equal text. Raises for a value whose content cannot be seen."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, sort_keys=True, ensure_ascii=False, default=_for_json)
    except (TypeError, ValueError):  # The keys cannot be sorted or held by JSON, or the value contains itself.
        return repr(value)


def _for_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(map(as_text, value))
    if type(value).__repr__ is object.__repr__:
        # That repr is only an address, which Python gives to the next object as well.
        return value.__dict__
    return repr(value)


def speaks_of_repeating(text: str) -> bool:
    """Whether a text mentions an action that takes many goes, such as scrolling."""
    return bool(_MANY_GOES.search(text.lower()))


def check_tool(tool: object) -> None:
    if not isinstance(tool, str):
        raise TypeError(f"tool must be the tool's name as a str, got {type(tool).__name__}")


class ToolCall:
    """A call's arguments by name, reduced to the policy's `tool_keys`. Raises if they cannot be read."""

    def __init__(self, tool: str, args: object, policy: Policy) -> None:
        self.tool = tool
        given = _by_name(args)
        keys = policy.tool_keys.get(tool)
        # A call with none of the keys keeps its arguments, so that a misspelt key cannot make all calls equal.
        self.keyed = keys is not None and (not keys or not keys.isdisjoint(given))
        self.args = {name: value for name, value in given.items() if not self.keyed or name in (keys or ())}
        self.ignored = [value for name, value in given.items() if name not in self.args]
        self.text = as_text(self.args.get("", self.args))
        self.identity = hash((tool, self.text))

    def role(self) -> Role:
        role = _role_by_name(self.tool)
        if role not in (Role.OTHER, Role.READ):
            return role
        for name, value in self.args.items():
            if isinstance(value, str) and (_is_command(name) or name == "action"):
                action = value[:_LONGEST_COMMAND].lower()
                if found := next((role for role, pattern in _ACTION_ROLES.items() if pattern.search(action)), None):
                    return found
        return Role.COMMAND if role is Role.OTHER and any(map(_is_command, self.args)) else role

    def prose_names(self) -> set[str]:
        """The arguments that hold sentences, as opposed to commands, names and pieces of a file to be replaced."""
        return {
            name
            for name, value in self.args.items()
            if is_prose(value) and not _is_command(name) and not _FRAGMENT.search(_spaced(name))
        }

    def files(self) -> list[object]:
        return [value for name, value in self.args.items() if _FILE.search(_spaced(name))]

    def only_prints(self) -> bool:
        """Whether this is a command that prints a constant, and so does nothing, whatever the constant is."""
        commands = (value for name, value in self.args.items() if name and _is_command(name))
        return any(isinstance(command, str) and _ONLY_PRINTS.fullmatch(command) for command in commands)

    def without_captions(self, role: Role, *, failed: bool = False) -> dict[str, object]:
        """The arguments without those that only explain the call."""
        if self.keyed:
            return self.args
        rest = {
            name: value
            for name, value in self.args.items()
            if not (isinstance(value, str) and _CAPTION.search(_spaced(name)))
        }
        if role is Role.HANDOFF:
            return rest if "transfer" in self.tool or "hand" in self.tool else {}
        if role is Role.THINK:
            return {name: value for name, value in self.args.items() if not isinstance(value, int)}
        if role is Role.PAUSE:
            return rest
        # The description of a new ticket is the work itself. That of a command or a search is not.
        runs = any(_is_command(name) or name == "action" for name in rest) and not role.writes
        explained = runs or role in (Role.READ, Role.POLL, Role.INPUT) or (failed and bool(self.files()))
        return rest if rest and explained else self.args


def without_tuning(args: Mapping[str, object], knobs: list[re.Pattern[str]]) -> dict[str, object]:
    """The arguments without retry counts and the like, nor amounts whose name matches one of `knobs`."""
    kept: dict[str, object] = {}
    for name, value in args.items():
        spaced = _spaced(str(name))
        if _BOOKKEEPING.search(spaced) or _is_knob(spaced, value, knobs):
            continue
        if knobs and isinstance(value, dict):
            value = without_tuning(value, knobs)
        elif knobs and isinstance(value, str) and len(value) <= _LONGEST_COMMAND:
            value = _SETTING_IN_TEXT.sub(r"\1", value)
            if _is_command(str(name)):
                value = _SHELL_COMMENT.sub("", value)
        kept[name] = value
    return kept


def without_layout(value: object, *, in_any_order: bool) -> str:
    """A short text without its spacing and closing punctuation, or as a mere set of words."""
    if not isinstance(value, str) or len(value) > _LONGEST_COMMAND:
        return as_text(value)
    words = words_of(value)
    if in_any_order and len(words) > 2 and not any(map(str.isdecimal, words)):
        return " ".join(sorted(set(words)))
    return "".join(value.split()).rstrip(".!?;") or value


def _by_name(args: object) -> dict[str, object]:
    """JSON text is parsed, so that spacing and the order of keys do not matter. A bare value gets the name ""."""
    if isinstance(args, str):
        try:
            args = json.loads(args)
        except (ValueError, RecursionError):
            return {"": args} if args else {}
    if isinstance(args, Mapping):
        return {str(name): value for name, value in args.items()}
    return {} if args is None else {"": args}


def _is_command(name: str) -> bool:
    return not name or bool(_COMMAND.search(_spaced(name)))


def _is_knob(name: str, value: object, knobs: list[re.Pattern[str]]) -> bool:
    if isinstance(value, str) and value.isdecimal():
        value = float(value)
    is_amount = isinstance(value, int | float) and value < _LARGEST_AMOUNT
    return is_amount and not _SUBJECT.search(name) and any(knob.search(name) for knob in knobs)


@lru_cache(maxsize=256)
def _role_by_name(tool: str) -> Role:
    name = _spaced(tool)
    roles = (Role.POLL, Role.READ) if _READS_FIRST.match(name) else _ROLES
    return next((role for role in roles if _ROLES[role].search(name)), Role.OTHER)


def _spaced(name: str) -> str:
    """`maxResults` and `max_results` as `max results`."""
    return " ".join(_NAME_PART.findall(name)).lower()
