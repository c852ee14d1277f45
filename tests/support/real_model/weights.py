"""The models on offer, each downloaded and converted once."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from .errors import ModelUnavailableError
from .storage import MODEL_DIR

SIZES = ("135M", "360M")

log = logging.getLogger(__name__)


def model_name(size: str) -> str:
    """The name under which the server offers the model of this size."""
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    return f"SmolLM2-{size}-Instruct"


def gguf_file(size: str) -> Path:
    """The model's GGUF file, written on first use."""
    name = model_name(size)
    path = MODEL_DIR / f"{name}-Q8_0.gguf"
    if not path.exists():
        _download_and_convert(f"HuggingFaceTB/{name}", path)
    return path


def _download_and_convert(repository: str, path: Path) -> None:
    # Imported late, so that collecting the tests needs none of the converter's packages.
    try:
        from huggingface_hub import hf_hub_download

        from .conversion import write_gguf
    except ImportError as error:
        raise ModelUnavailableError(f"Converting the model needs the Python package {error.name}.") from error

    log.info("Downloading %s and converting it to %s", repository, path)
    MODEL_DIR.mkdir(exist_ok=True)
    # Written aside and then moved, so that an interrupted run leaves no half file to be taken for a model.
    with TemporaryDirectory(dir=MODEL_DIR) as scratch:
        unfinished = Path(scratch) / path.name
        write_gguf(lambda name: Path(hf_hub_download(repository, name)), unfinished)
        unfinished.replace(path)
