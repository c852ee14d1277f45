"""Reduces text to what it says: no JSON escapes, no spacing and no list numbers."""

import re

LIST_MARK = b"\x01"
NOT_LETTERS = bytes(byte for byte in range(128) if not chr(byte).isalpha())

_LIST_NUMBER = re.compile(r"(\n[ #*(\[]{0,8}(?:[^\W\d]{1,12} )?)(?:\d{1,4}(?=[.):\]]\D)|(?<=# )[\d.]{3,12}(?= ))")
_UNFINISHED = re.compile(
    r"(?:\n|\\n)[ #*(\[]*(?:[^\W\d]+ ?)?[\d.]*[):\]]?\Z|(?:\\u[dD][89abAB]\w\w)?(?:\\(?:u\w{0,3})?)?\Z"
)
_LONGEST_UNFINISHED = 28
# Without UTF-8's lead bytes an alphabet takes one byte a letter and CJK two, so that a byte says about as much in any
# script. 0xE2 and 0xF0 stay, to mark symbols and emoji.
_DROPPED = b" \t\r\\" + bytes(byte for byte in range(0xC0, 0x100) if byte not in (0xE2, 0xF0))


def finished_length(text: str) -> int:
    """How much of `text` can be condensed now, leaving out an escape or a list number that may be incomplete."""
    unfinished = _UNFINISHED.search(text, max(0, len(text) - _LONGEST_UNFINISHED))
    return unfinished.start() if unfinished else len(text)


def unescape(text: str) -> str:
    """Undo the JSON escapes of line breaks, tabs and non-ASCII characters."""
    if "\\" not in text:
        return text
    if "\\u" in text:
        text = text.encode("raw_unicode_escape").decode("raw_unicode_escape", "ignore")
        # Emoji are escaped as two halves, which this joins.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\\n", "\n").replace("\\t", "\t").replace("\\r", "\r")


def mark_list_numbers(plain: str) -> str:
    """Put one mark in place of each number that labels a line, as in `12.` or `Step 3:`."""
    return _LIST_NUMBER.sub(lambda number: number[1] + "\x01", plain)


def condense(plain: str) -> bytes:
    """Unescaped text as bytes that are quick to search."""
    return mark_list_numbers(plain).encode("utf-8", "replace").translate(None, _DROPPED)


def letter_count(content: bytes) -> int:
    """Bytes of condensed text that belong to letters of any script."""
    symbols = 3 * content.count(0xE2) + 4 * content.count(0xF0)
    return max(0, len(content.translate(None, NOT_LETTERS)) - symbols)


def is_wordless(content: bytes) -> bool:
    """Whether condensed text is padding, a grid or a drawing."""
    return letter_count(content) < len(content) / 4 or len(set(content.translate(None, NOT_LETTERS))) < 4
