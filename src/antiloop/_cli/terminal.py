"""Make untrusted text safe to show in a terminal."""

import re

# C0 and C1 controls, line and paragraph separators, bidi marks, overrides and isolates, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep_layout: bool = False) -> str:
    """Spell out, as Python escapes, the characters that could steer a terminal or that it cannot encode.

    Newlines and tabs are spelled out too, unless `keep_layout` is set.
    """
    kept = "\n\t" if keep_layout else ""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], text)
