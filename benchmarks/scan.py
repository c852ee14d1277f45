"""Time `antiloop scan` beside a bare loop of json.loads and Detector.feed, each as a process of its own.

python -m benchmarks.scan FILE.jsonl...

Every line must hold a `text`.
"""

import argparse
import os
import subprocess
import sys

SCAN = "from antiloop._cli import main; main(['scan', '--field', 'text', sys.argv[1]])"
BARE = """
import json
from antiloop import Detector
for line in open(sys.argv[1], encoding="utf-8"):
    Detector().feed(json.loads(line)["text"])
"""


def measure(program: str, path: str) -> tuple[float, float]:
    """Processor seconds, and peak memory in MB as Linux counts it."""
    with subprocess.Popen([sys.executable, "-c", f"import sys\n{program}", path], stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"could not time {path}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--runs", type=int, default=3, help="the best of this many counts")
    args = parser.parse_args()
    for path in args.files:
        print(f"{path}: {os.path.getsize(path) / 1e6:.2f} MB")
        for name, program in (("scan", SCAN), ("bare", BARE)):
            seconds, memory = min(measure(program, path) for _ in range(args.runs))
            print(f"  {name}: {seconds:.2f} s, {memory:.0f} MB")


if __name__ == "__main__":
    main()
