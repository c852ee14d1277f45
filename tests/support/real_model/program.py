"""Find `llama-server`, installing it from conda-forge when the machine has none."""

import logging
import shutil
import subprocess

from .errors import ModelUnavailableError
from .storage import MODEL_DIR

# The bare version could resolve to a CUDA build, which is gigabytes larger.
PACKAGE = "llama.cpp=9222=cpu*"
PREFIX = MODEL_DIR / "llama.cpp"

log = logging.getLogger(__name__)


def llama_server() -> str:
    """The path of `llama-server`: the one on PATH, else the project's own copy."""
    return shutil.which("llama-server") or shutil.which("llama-server", path=PREFIX / "bin") or _install()


def _install() -> str:
    micromamba = shutil.which("micromamba")
    if micromamba is None:
        raise ModelUnavailableError(
            "Neither llama-server nor micromamba is on PATH. "
            "Install llama.cpp, or install micromamba and this command fetches llama.cpp itself."
        )
    log.info("Installing %s into %s", PACKAGE, PREFIX)
    command = [micromamba, "create", "--yes", "--prefix", str(PREFIX), "--override-channels", "-c", "conda-forge"]
    result = subprocess.run([*command, PACKAGE], capture_output=True, text=True)
    if result.returncode != 0:
        raise ModelUnavailableError(f"micromamba could not install {PACKAGE}:\n{result.stderr}")
    return str(PREFIX / "bin" / "llama-server")
