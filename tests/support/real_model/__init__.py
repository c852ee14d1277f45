"""A real language model on this machine: SmolLM2-Instruct behind llama.cpp's `llama-server`."""

from .errors import ModelUnavailableError
from .server import serve
from .weights import SIZES, model_name

__all__ = ["SIZES", "ModelUnavailableError", "model_name", "serve"]
