"""Whether the code or JSON in an answer parses."""

import ast
import json
import re
import warnings
from collections.abc import Callable

PARSERS: dict[str, Callable[[str], object]] = {"code": ast.parse, "json": json.loads}

# The language tag is ignored: Python in answer to a request for JSON must count as a failure.
_FENCED_BLOCK = re.compile(r"^```[^\n]*\n(.*?)^```", re.DOTALL | re.MULTILINE)


def parses(kind: str, answer: str) -> bool:
    """Whether the longest fenced block, or the whole answer if it has none, is valid Python or JSON."""
    source = max(_FENCED_BLOCK.findall(answer), key=len, default=answer)
    try:
        with warnings.catch_warnings(action="ignore"):
            PARSERS[kind](source)
    except (SyntaxError, ValueError):
        return False
    return bool(source.strip())
