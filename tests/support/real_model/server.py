"""Run `llama-server` on the loopback interface for the length of a `with` block."""

import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from tempfile import TemporaryFile
from typing import IO

from .errors import ModelUnavailableError
from .program import llama_server
from .weights import gguf_file, model_name

HOST = "127.0.0.1"
DEFAULT_SLOTS = 2
START_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 5
POLL_SECONDS = 0.1
LOG_TAIL_BYTES = 2000


@contextmanager
def serve(
    size: str = "135M",
    *,
    port: int = 0,
    threads: int | None = None,
    slots: int = DEFAULT_SLOTS,
    context_per_slot: int = 4096,
    extra_arguments: Sequence[str] = (),
) -> Iterator[str]:
    """Serve the model and yield its OpenAI-compatible base URL, which ends in `/v1`.

    Port 0 picks a free one. `/slots` and `/metrics` are served beside `/v1`.
    """
    model, program = gguf_file(size), llama_server()
    port = _free_port(port)
    options = {
        "--model": model,
        "--alias": model_name(size),
        "--host": HOST,
        "--port": port,
        "--threads": threads or -1,  # -1 leaves the choice to the server
        "--parallel": slots,
        "--ctx-size": slots * context_per_slot,
    }
    command = [program, *(str(part) for option in options.items() for part in option), "--slots", "--metrics"]
    with TemporaryFile() as log:
        process = subprocess.Popen([*command, *extra_arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            _wait_until_healthy(process, port, log)
            yield f"http://{HOST}:{port}/v1"
        finally:
            _stop(process)


def _free_port(wanted: int) -> int:
    """Checked beforehand, or another server on that port would pass the health check in place of ours."""
    try:
        with socket.create_server((HOST, wanted)) as probe:
            return probe.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise ModelUnavailableError(f"Cannot listen on port {wanted}: {error}") from error


def _wait_until_healthy(process: subprocess.Popen[bytes], port: int, log: IO[bytes]) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while not _is_healthy(port):
        if process.poll() is not None or time.monotonic() > deadline:
            log.seek(0)
            tail = log.read()[-LOG_TAIL_BYTES:].decode(errors="replace")
            raise ModelUnavailableError(f"llama-server did not become ready. Its log ends:\n{tail}")
        time.sleep(POLL_SECONDS)


def _is_healthy(port: int) -> bool:
    try:
        with closing(HTTPConnection(HOST, port, timeout=1)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == HTTPStatus.OK
    except (OSError, HTTPException):
        return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
