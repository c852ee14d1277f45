"""Reduces text to what it says, and holds the small measures of text that the other modules share.

*Plain* text has no JSON escapes, so a tool argument reads like an answer. *Condensed* text also has no spacing and no
list numbers, and is bytes, which are quick to search and need no notion of a word.
"""

import re
from typing import AnyStr

LONGEST_TEMPLATE = 1_000
LIST_MARK = b"\x01"
NOT_LETTERS = bytes(byte for byte in range(128) if not chr(byte).isalpha())

_LIST_NUMBER = re.compile(r"(\n[ #*(\[]{0,8}(?:[^\W\d]{1,12} )?)(?:\d{1,4}(?=[.):\]]\D)|(?<=# )[\d.]{3,12}(?= ))")
_UNFINISHED = re.compile(
    r"(?:\n|\\n)[ #*(\[]*(?:[^\W\d]+ ?)?[\d.]*[):\]]?\Z|(?:\\u[dD][89abAB]\w\w)?(?:\\(?:u\w{0,3})?)?\Z"
)
_LONGEST_UNFINISHED = 28
_SENTENCE = re.compile(r"(?!\Z)(?:[^\n\\.!?。！？]++|\\[^n]|[.!?](?!\s|\\n))*+(?:[.!?。！？]|\\\Z)?(?:\s|\\n)*+")
# Without UTF-8's lead bytes an alphabet takes one byte a letter and CJK two, so that a byte says about as much in any
# script. 0xE2 and 0xF0 stay, to mark symbols and emoji.
_DROPPED = b" \t\r\\" + bytes(byte for byte in range(0xC0, 0x100) if byte not in (0xE2, 0xF0))


def finished_length(text: str) -> int:
    """How much of `text` can be condensed now, leaving out an escape or a list number that may be incomplete."""
    tail = text[-_LONGEST_UNFINISHED:]
    if "\n" not in tail and "\\" not in tail:
        return len(text)
    unfinished = _UNFINISHED.search(text, max(0, len(text) - _LONGEST_UNFINISHED))
    return unfinished.start() if unfinished else len(text)


def unescape(text: str) -> str:
    """Undo the JSON escapes of line breaks, tabs and non-ASCII characters."""
    if "\\" not in text:
        return text
    if "\\u" in text:
        text = text.encode("raw_unicode_escape").decode("raw_unicode_escape", "ignore")
        text = join_surrogates(text)
    return text.replace("\\n", "\n").replace("\\t", "\t").replace("\\r", "\r")


def join_surrogates(text: str) -> str:
    """An emoji may be escaped, or streamed, as the two halves of a surrogate pair. SDKs refuse to send halves."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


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


def shared_ending(text: AnyStr, earlier: int, later: int) -> int:
    """How many characters before the position `earlier` equal those before `later`."""
    low, high = 0, earlier
    while low < high:
        # Most matches are short, so the search widens before it halves.
        middle = min((low + high + 1) // 2, 4 * low + 64)
        if text.endswith(text[earlier - middle : earlier - low], 0, later - low):
            low = middle
        else:
            high = middle - 1
    return low


def sentences(text: str) -> list[str]:
    """`text`, escaped or not, cut after each sentence and each line. The pieces add up to the whole."""
    return _SENTENCE.findall(text)


def one_template(plain: str) -> bool:
    """Whether `plain` is one short unit over and over, once digits and spaces are left out."""
    template = plain.encode("utf-8", "replace").translate(None, b"0123456789 ")
    period = template.find(template[: len(template) // 2], 1)
    return not template or (0 < period <= LONGEST_TEMPLATE and template.endswith(template[:-period]))
