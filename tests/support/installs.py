"""Checks that need an environment of their own: python -m tests.support.installs {package,oldest}"""

import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

from tests.support.programs import ROOT


def run(*command, cwd=ROOT):
    subprocess.run([str(part) for part in command], cwd=cwd, check=True)


def package(folder):
    """A wheel and a git URL each install into an empty environment, where the demo runs."""
    pip = (sys.executable, "-m", "pip", "--quiet")
    run(*pip, "wheel", "--no-deps", "--wheel-dir", folder, ".")
    for name, source in {"wheel": next(folder.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}.items():
        venv.create(folder / name)
        run(*pip, "--python", folder / name, "install", source)
        shown = subprocess.check_output([folder / name / "bin" / "antiloop", "demo"], cwd=folder, text=True)
        assert "Recovered" in shown
        assert any((folder / name).rglob("antiloop/py.typed"))
        print(f"Installed from {name}, and the demo ran.")


def oldest(folder):
    """The tests pass with every dependency at its lower bound, and whichever test packages go with those."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    bounds = [*project["dependencies"], *(bound for extra in extras.values() for bound in extra)]
    pins = [bound.replace(">=", "==") for bound in bounds]
    venv.create(folder)
    # pip takes far too long to find the test packages' matching releases.
    install = (sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", folder)
    run(*install, f".[{','.join(extras)}]", *pins, "--group", "test")
    skipped = ("--ignore", "tests/project/test_examples.py")  # They need the current agent frameworks.
    run(folder / "bin" / "pytest", "--quiet", "--numprocesses", "3", *skipped)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"package": package, "oldest": oldest}[sys.argv[1]](Path(scratch))
