"""Turn whatever a tool takes or returns into text that can be compared."""

import json
from collections.abc import Mapping, Set


def parsed_arguments(args: object) -> object:
    """A JSON string as the data it holds, so that spacing and the order of keys do not matter."""
    if isinstance(args, str):
        try:
            return json.loads(args)
        except (ValueError, RecursionError):
            pass
    return args


def result_text(result: object) -> str:
    """The text of a result. Text blocks lose their envelope, which often holds a fresh id."""
    if isinstance(result, list) and result and all(isinstance(block, str | dict) for block in result):
        return "\n".join(as_text(_block_content(block)) for block in result)
    return "" if result is None else as_text(result)


def as_text(value: object) -> str:
    """Equal values give equal text. Raises for a value whose content cannot be seen."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, sort_keys=True, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError):  # keys that JSON cannot sort or hold, or a value that contains itself
        return repr(value)


def _block_content(block: str | dict[str, object]) -> object:
    if isinstance(block, dict) and block.get("type") == "text":
        return block.get("text", block)
    return block


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(map(as_text, value))
    if type(value).__repr__ is object.__repr__:
        # That repr is only an address, which Python gives to the next object as well.
        return value.__dict__
    return repr(value)
