"""The one error that setting up the real model raises."""


class ModelUnavailableError(RuntimeError):
    """The model cannot be served; the message says what to do about it."""
