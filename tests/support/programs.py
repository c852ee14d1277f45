"""Running the project's programs as a user would."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*args, status=0):
    """The standard output of `python ARGS`, run from the project's root."""
    done = subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == status, done.stderr
    return done.stdout
