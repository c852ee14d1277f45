"""The package's logger."""

import logging
import traceback

logger = logging.getLogger("antiloop")


def log_fault(what: str, error: BaseException) -> None:
    """Log a fault that must not reach the stream. Its message is left out because it may quote generated text."""
    frames = traceback.extract_tb(error.__traceback__)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    logger.error("%s raised %s%s", what, type(error).__name__, where)
