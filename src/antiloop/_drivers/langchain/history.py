"""An agent's steps, and the warnings that it has had, read from its messages.

Nothing else is stored, so threads and checkpoints need no handling. A warning is not a message of its own: it is
recorded in the `response_metadata` of the answer to it, and put back into later requests from there.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from antiloop._detection.loop import Loop
from antiloop._detection.policy import Policy
from antiloop._detection.steps import find_step_loop
from antiloop._drivers.langchain.chains import with_note

WARNING_KEY = "repetition_warning"
"""In the `response_metadata` of the answer to a warning: the warning's text."""
STOP_KEY = "repetition"
"""In the `response_metadata` of the message that ends an agent: the event, without its sample."""
RESUMED_KEY = "repetition_resumed"
"""In the `response_metadata` of the first answer after a person has said to go on."""

_CHAT_MESSAGES = 200
_KINDS_OF_TALK = ("circling_chat", "courtesies")


@dataclass(frozen=True)
class Turn:
    """The messages since the user's last one."""

    messages: Sequence[BaseMessage]
    start: int
    unjudged: int
    """Where the steps start that no warning has dealt with yet."""
    warnings: int

    @classmethod
    def of(cls, messages: Sequence[BaseMessage]) -> "Turn":
        start = next((i + 1 for i in reversed(range(len(messages))) if isinstance(messages[i], HumanMessage)), 0)
        unjudged, warnings = start, 0
        for index in range(start, len(messages)):
            marks = messages[index].response_metadata
            if not marks.keys().isdisjoint((WARNING_KEY, STOP_KEY, RESUMED_KEY)):
                unjudged, warnings = index, 0 if RESUMED_KEY in marks else warnings + 1
        return cls(messages, start, unjudged, warnings)

    def find_loop(self, policy: Policy, system: str, *, is_new: bool = False) -> tuple[Loop, str] | None:
        """A loop that the latest step is part of. With `is_new`, only one that the step before was not part of."""

        def prompt() -> str:
            return f"{system}\n{self.messages[self.start - 1].text if self.start else ''}"

        if self.start == len(self.messages):
            return self._find_repeated_answer(policy, prompt)
        judged = self.messages[self.unjudged :]
        found = find_step_loop(list(_steps(judged)), policy, prompt)
        if found and is_new:
            latest = max(i for i, message in enumerate(judged) if isinstance(message, AIMessage))
            return None if find_step_loop(list(_steps(judged[:latest])), policy, prompt) else found
        return found

    def _find_repeated_answer(self, policy: Policy, prompt: Callable[[], str]) -> tuple[Loop, str] | None:
        """The answers so far have gone in circles, and the user's new message does not lead out of that."""
        steps = list(_steps(self.messages[-_CHAT_MESSAGES:]))
        found = find_step_loop(steps[:-1], policy, prompt)
        return found if found and find_step_loop(steps, policy, prompt) else None


def _steps(messages: Sequence[BaseMessage]) -> Iterator[tuple[str, Any, Any]]:
    calls: dict[str | None, Any] = {}
    for message in messages:
        if isinstance(message, AIMessage):
            calls = {call["id"]: call for call in (*message.tool_calls, *message.invalid_tool_calls)}
            if not calls:
                yield message.name or "assistant", {}, message.text
        elif isinstance(message, ToolMessage) and (call := calls.get(message.tool_call_id)):
            yield call["name"] or "", call["args"], message.content
        elif isinstance(message, HumanMessage):
            yield "user", {}, message.text


def warning_about(loop: Loop, *, is_last: bool) -> str:
    """It does not quote the call, since a model tends to copy what it has just read."""
    what = "last messages have" if loop.kind in _KINDS_OF_TALK else "last steps have"
    return (
        f"Your {what} brought nothing new, and more of the same will not either. Work out what you know so far and "
        "what is in the way. Then take a different approach, or answer now and say what you could not do."
        + " If you go on as before, you will be stopped."
        * is_last
    )


def with_warnings(messages: Sequence[BaseMessage], new: str | None, model: Callable[[], str | None]) -> list[Any]:
    """The model goes on seeing each warning where it was given."""
    shown: list[BaseMessage] = []
    for message in messages:
        # Other middleware may have added a message as a dict or a string.
        if warning := getattr(message, "response_metadata", {}).get(WARNING_KEY):
            shown = with_note(shown, warning, model())
        shown.append(message)
    return with_note(shown, new, model()) if new else shown
