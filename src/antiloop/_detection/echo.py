"""Decides how much of a streaming text may be shown, so that a reader does not watch a loop.

A detector needs several copies to be sure of a loop, and what has been shown cannot be taken back. Text is therefore
held on much weaker evidence than a cut needs: a wrong hold costs the reader a pause and nothing else.

The text is read in blocks, with every digit masked so that counters repeat too. The phrase that ends each block is
remembered, and a block is an *echo* if a remembered phrase ends anywhere in it. That finds a copy at any distance and
alignment while storing only one phrase a block.

An echo starts a hold at the end of the current word. Echoes earn patience and new blocks spend it, so the hold bridges
the edits in a near copy. When the patience is spent, everything is released.

Healthy text also quotes itself here and there, so a hold is at first *tentative*: the reader falls at most `_MAX_LAG`
characters and one block behind, and older text is released word by word. Once echoes are dense the hold is *firm*: it
has more patience, and releases nothing until the text moves on.

Every decision is made at a fixed position, so the result does not depend on how the text is split into chunks.
"""

import re
from collections import deque
from operator import itemgetter

_BLOCK = 16
_PHRASE = 32
_MAX_LAG = 384

# Patience is counted in blocks of new text.
_PATIENCE_PER_ECHO = 4
_TENTATIVE_PATIENCE = 8
_FIRM_PATIENCE = 24

# Among the latest blocks, a second copy scores 1 and a later copy 2. A hold is firm if they reach this score, or after
# an unbroken run of echoes, which is all that the second copy of a long passage offers.
_SCORED_BLOCKS = _MAX_LAG // _BLOCK
_FIRM_SCORE = 32
_FIRM_RUN = 32

# A phrase is remembered for between one and two generations of this many different phrases, which is at least 24,000
# characters.
_GENERATION = 1500

_DIGIT = re.compile(r"\d")
# Chinese and Japanese have no spaces, so their punctuation ends a word as well.
_WORD_END = re.compile(r"[\s、。，；]")
_phrases_ending_in_block = itemgetter(*(slice(start, start + _PHRASE) for start in range(1, _BLOCK + 1)))


class Echo:
    """Holds back the part of one stream of text that echoes its earlier text.

    When the stream ends without a loop, the caller shows whatever is still held.
    """

    def __init__(self) -> None:
        self._position = 0  # The length of the whole blocks that have been read.
        self._pending = ""  # The text after them.
        self._recent = ""  # Their end, with digits masked.
        self._phrases = _Phrases()
        self._scores: deque[int] = deque(maxlen=_SCORED_BLOCKS)
        self._run = 0  # Echoes since the last block of new text.
        self._patience = 0
        self._firm = False
        self._held_from: int | None = None  # None while nothing is held, or while a hold waits for the word to end.

    def feed(self, text: str) -> int:
        """Take the next chunk. Returns how many characters of the whole text may be shown, which never decreases."""
        self._pending = pending = self._pending + text
        if len(pending) >= _BLOCK:
            whole = len(pending) - len(pending) % _BLOCK
            masked = _DIGIT.sub("0", pending)
            for start in range(0, whole, _BLOCK):
                self._read(masked[start : start + _BLOCK])
            self._pending = pending = pending[whole:]
        if self._held_from is not None:
            return self._held_from
        return self._position + (_first_word_end(pending) if self._patience else len(pending))

    def _read(self, block: str) -> None:
        if self._patience and self._held_from is None:
            self._held_from = self._position + _first_word_end(block)
        self._position += _BLOCK
        self._recent = recent = (self._recent + block)[-_MAX_LAG:]
        score = self._phrases.count_and_add(recent[-_PHRASE - _BLOCK :])
        self._scores.append(score)
        self._run = self._run + 1 if score else 0

        if score:
            self._firm = self._firm or self._run >= _FIRM_RUN or sum(self._scores) >= _FIRM_SCORE
            most = _FIRM_PATIENCE if self._firm else _TENTATIVE_PATIENCE
            self._patience = min(most, self._patience + _PATIENCE_PER_ECHO)
        elif self._patience:
            self._patience -= 1
            if not self._patience:
                self._held_from, self._firm = None, False

        if self._held_from is not None and not self._firm and self._held_from < self._position - _MAX_LAG:
            self._held_from = self._position - _MAX_LAG + _first_word_end(recent[:_BLOCK])


class _Phrases:
    """The phrases that ended recent blocks, each with the number of its copies so far, counted up to 2."""

    def __init__(self) -> None:
        self._copies: dict[str, int] = {}
        # This replaces `_copies` when it is full, which forgets old phrases without tracking their ages.
        self._newest: dict[str, int] = {}

    def count_and_add(self, text: str) -> int:
        """How often the block that ends `text` came before: 0, 1, or 2 for more. Remembers its last phrase."""
        phrases = _phrases_ending_in_block(text) if len(text) == _PHRASE + _BLOCK else ()
        earlier = 0 if self._copies.keys().isdisjoint(phrases) else max(filter(None, map(self._copies.get, phrases)))
        phrase = text[-_PHRASE:]
        self._copies[phrase] = self._newest[phrase] = 2 if earlier else 1
        if len(self._newest) == _GENERATION:
            self._copies, self._newest = self._newest, {}
        return earlier


def _first_word_end(text: str) -> int:
    """Where the first word of `text` ends, or its length if the word goes on."""
    end = _WORD_END.search(text)
    return end.start() if end else len(text)
