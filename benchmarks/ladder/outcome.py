"""What became of one prompt under one strategy."""

from dataclasses import dataclass

from antiloop import Detector

from .generation import Generation
from .prompts import Prompt
from .syntax import parses

# Ending at once also avoids a loop, so answers this short are counted where they can be seen.
STUB_TOKENS = 40


@dataclass(frozen=True)
class Outcome:
    prompt: Prompt
    attempts: list[Generation]

    @property
    def answer(self) -> str:
        return "".join(self.attempts[-1].chunks)

    @property
    def looped(self) -> bool:
        return Detector().feed(self.answer) is not None

    @property
    def recovered(self) -> bool:
        """The last attempt ended by itself, without a loop. Reaching the token cap is a failure."""
        return self.attempts[-1].finish_reason == "stop" and not self.looped

    @property
    def is_stub(self) -> bool:
        return self.recovered and self.answer_tokens < STUB_TOKENS

    @property
    def parses(self) -> bool:
        return self.recovered and parses(self.prompt.kind, self.answer)

    @property
    def answer_tokens(self) -> int:
        return len(self.attempts[-1].chunks)

    @property
    def retry_tokens(self) -> int:
        return sum(len(attempt.chunks) for attempt in self.attempts[1:])

    @property
    def tokens(self) -> int:
        return len(self.attempts[0].chunks) + self.retry_tokens
