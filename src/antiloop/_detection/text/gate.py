"""The cheap test that lets healthy text skip closer study."""

from antiloop._detection.text.condense import NOT_LETTERS

_KEPT = 8_000
_PROBE = 16
_FEW_LETTERS = 12


class Gate:
    """Remembers only letters, so that changing numbers and layout cannot hide a repeat."""

    __slots__ = ("_letters",)

    def __init__(self) -> None:
        self._letters = bytearray()

    def opens(self, block: str) -> bool:
        """Take the next block. True if it has hardly any letters, or ends in two phrases that came before."""
        fresh = block.encode("utf-8", "ignore").translate(None, NOT_LETTERS)
        if len(fresh) < _FEW_LETTERS:
            return True
        letters = self._letters
        letters += fresh
        del letters[:-_KEPT]
        return (
            letters.rfind(letters[-_PROBE:], 0, -1) >= 0
            and letters.rfind(letters[-2 * _PROBE : -_PROBE], 0, -_PROBE - 1) >= 0
        )
