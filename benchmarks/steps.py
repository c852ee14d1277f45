"""Score `StepDetector` on labelled tool-call sequences and on real agent runs.

python -m benchmarks.steps CORPUS_DIR

The directory holds tool_cases.jsonl (rows of id, label, steps) and trajectories.jsonl.xz (rows of id, success, steps).
"""

import argparse
import json
import lzma
import time
from itertools import product
from pathlib import Path
from typing import Any, get_args

from antiloop._detection.loop import Loop
from antiloop._detection.policy import Policy, Sensitivity
from antiloop._detection.steps import StepDetector

Row = dict[str, Any]


def load(path: Path) -> list[Row]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def first_loop(row: Row, policy: Policy, *, per_turn: bool = False, with_hash: bool = False) -> Loop | None:
    detector = StepDetector(policy)
    for step in row["steps"]:
        if per_turn and step["user_turn_before"]:
            detector = StepDetector(policy)
        result = f"{step['result']} {step['result_sha']}" if with_hash else step["result"]
        if loop := detector.observe(step["tool"], step["args"], result):
            return loop
    return None


def report_cases(cases: list[Row], policy: Policy) -> None:
    wrong = [case["id"] for case in cases if bool(first_loop(case, policy)) != (case["label"] == "loop")]
    print(f"cases right: {len(cases) - len(wrong)}/{len(cases)}", *wrong)


def report_runs(runs: list[Row], policy: Policy, *, list_flagged: bool) -> None:
    print(f"{'runs flagged':44}{'successful':>12}{'failed':>12}{'ungraded':>12}")
    for per_turn, with_hash in product((True, False), repeat=2):
        loops = [(run, first_loop(run, policy, per_turn=per_turn, with_hash=with_hash)) for run in runs]
        grades = [[bool(loop) for run, loop in loops if run["success"] is grade] for grade in (True, False, None)]
        name = f"{'afresh each turn' if per_turn else 'whole run'}, {'result and hash' if with_hash else 'cut result'}"
        print(f"{name:44}" + "".join(f"{sum(flags)}/{len(flags)}".rjust(12) for flags in grades))
        for run, loop in loops:
            if loop and list_flagged:
                print(f"  {run['id']} success={run['success']} {loop} {loop.sample!a}")


def report_speed(runs: list[Row], policy: Policy) -> None:
    start, observed = time.process_time(), 0
    for run in runs:
        loop = first_loop(run, policy)
        observed += loop.detected_at if loop else len(run["steps"])
    print(f"observe: {(time.process_time() - start) / observed * 1e6:.0f} µs a step over {observed} steps")
    huge = "Error: line 12 of the log\n" * 400_000
    start = time.process_time()
    StepDetector(policy).observe("read", {}, huge)
    print(f"observe: {(time.process_time() - start) * 1e3:.0f} ms for a result of {len(huge) / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--sensitivity", choices=get_args(Sensitivity), default="balanced")
    parser.add_argument("--flagged", action="store_true", help="list the flagged runs")
    args = parser.parse_args()
    policy = Policy(sensitivity=args.sensitivity)
    runs = load(args.corpus / "trajectories.jsonl.xz")
    report_cases(load(args.corpus / "tool_cases.jsonl"), policy)
    report_runs(runs, policy, list_flagged=args.flagged)
    report_speed(runs, policy)


if __name__ == "__main__":
    main()
