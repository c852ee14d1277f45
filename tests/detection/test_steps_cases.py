"""Whole runs of tool calls: those that are stuck, and healthy ones that look like them."""

import hashlib
import json
import uuid
from itertools import product
from pathlib import Path

import pytest

from antiloop._detection.steps import StepDetector

RECORDED = [json.loads(line) for line in Path(__file__).with_name("tool_cases.jsonl").read_text("utf-8").splitlines()]
NAMES = ["".join(letters) for letters in product("bdfgkl", "aeiou", "mn")]
THANKS = ["Thanks so much!", "I really appreciate it.", "Thank you again!", "You too, take care!", "Cheers, goodbye!"]
REPLIES = ["You're welcome!", "Happy to help.", "Any time! Let me know if you need anything else.", "Likewise!"]
SOURCE = "import os\n\n\ndef main():\n    settings = os.environ.copy()\n    print(sorted(settings))\n    return 0\n"


def digest(n, length=8):
    return hashlib.sha256(str(n).encode()).hexdigest()[:length]


def first_loop(steps):
    detector = StepDetector()
    return next(filter(None, (detector.observe(*step) for step in steps)), None)


def run(make, length):
    """`make` gives the step, or the list of steps, of round n."""
    rounds = (make(n) for n in range(length))
    return [step for made in rounds for step in (made if isinstance(made, list) else [made])][:length]


def same_call(make_result):
    return lambda n: ("api", {"path": "/report"}, make_result(n))


FAILURES = {
    "uuid": lambda n: f"Error: access denied [{uuid.UUID(digest(n, 32))}]",
    "iso time": lambda n: f"2026-03-01T10:{n:02}:07.{n * 37}Z ERROR disk quota exceeded",
    "epoch": lambda n: {"error": "bad token", "at": 1_760_000_000 + n},
    "decimal id": lambda n: f"500 Internal Server Error, reference #{n * 13}",
    "prefixed id": lambda n: f"Forbidden: evt_{digest(n, 12).upper()}",
    "letters only": lambda n: {"ok": False, "request_id": NAMES[n]},
    "attempt count": lambda n: f"Login failed (attempt {n + 1})",
    "duration": lambda n: f"1 failed, 12 passed in {1 + n / 7:.2f}s",
    "address": lambda n: f"TypeError: <Cart object at 0x7f{digest(n)}> is not iterable",
    "temporary folder": lambda n: f"cannot open /tmp/build-{n}{digest(n)}/out.o",
    "rate limit": lambda n: f"429 Too Many Requests, retry after {30 + n}s",
    "long traceback": lambda n: f"Traceback at 10:00:{n:02}\n" + "  in handler\n" * 900 + f"KeyError ({digest(n)})",
    "bare status": lambda n: f"404 Not Found (trace {digest(n)})",
}

STUCK = {
    **{f"failure with fresh {name}": ("repeated_failure", same_call(make)) for name, make in FAILURES.items()},
    "empty with a latency": ("repeated_call", same_call(lambda n: f"0 results (took {n + 9} ms)")),
    "data with a request id": ("repeated_call", same_call(lambda n: {"plan": "pro", "request_id": digest(n)})),
    "blocks with ids": ("repeated_call", same_call(lambda n: [{"type": "text", "text": "42", "id": NAMES[n]}])),
    "a job that never starts": ("repeated_call", same_call(lambda n: "queued")),
    "rewriting a file": ("repeated_call", lambda n: ("write_file", {"path": "a.py", "text": SOURCE}, "ok")),
    "two errors in turn": ("call_cycle", same_call(lambda n: ["Error: locked", "Error: stale"][n % 2])),
    "edit and revert": (
        "call_cycle",
        lambda n: [
            ("edit", {"old": "<>"[n % 2], "new": "><"[n % 2]}, "ok"),
            ("shell", {"command": "pytest"}, f"FAILED test_{NAMES[n % 2]} in 0.{n + 10}s"),
        ],
    ),
    "the same edit and test": (
        "call_cycle",
        lambda n: [("edit", {"text": SOURCE}, "ok"), ("test", {}, f"Running tests\n1 failed in 0.{n + 10}s")],
    ),
    "a cycle with doubled calls": ("call_cycle", lambda n: ("read", {"path": "aab"[n % 3]}, SOURCE)),
    "a cycle through a hub": ("call_cycle", lambda n: ("open", {"url": "hahbhc"[n % 6]}, "a page")),
    "three calls in no order": ("call_cycle", lambda n: ("read", {"path": "abcbacabcacb"[n % 12]}, SOURCE)),
    "handing over": ("call_cycle", lambda n: (f"transfer_to_{NAMES[n % 3]}", {}, "transferred")),
    "timeout": ("creeping_argument", lambda n: ("shell", {"command": "make", "timeout": 30 + n}, "nothing to do")),
    "timeout, success": ("creeping_argument", lambda n: ("shell", {"command": "true", "timeoutMs": n}, "ok")),
    "limit": ("creeping_argument", lambda n: ("read_file", {"path": "a.py", "limit": 100 + n}, SOURCE)),
    "last line": ("creeping_argument", lambda n: ("view", {"path": "a.py", "end_line": str(90 + n)}, SOURCE)),
    "max results": ("creeping_argument", lambda n: ("web", {"q": "zork", "maxResults": 5 * n}, "No results")),
    "nested option": ("creeping_argument", lambda n: ("find", {"q": "x", "options": {"depth": n}}, [])),
    "offset past the end": ("creeping_argument", lambda n: ("read", {"path": "a", "offset": 900 + n}, "")),
    "page past the end": ("creeping_argument", lambda n: ("orders", {"page": 9 + n}, {"items": [], "total": 80})),
    "nonce": ("creeping_argument", lambda n: ("fetch", {"url": "/a", "nonce": digest(n)}, "<html>")),
    "reason": ("creeping_argument", lambda n: ("ls", {"path": "x", "reason": NAMES[n]}, "No such directory")),
    "flag in a command": ("creeping_argument", lambda n: ("shell", {"command": f"tail -n {n + 50} a.py"}, SOURCE)),
    "flag, short answer": ("creeping_argument", lambda n: ("shell", {"command": f"head -{n + 9} log"}, "built")),
    "cap, short answer": ("creeping_argument", lambda n: ("run", {"cmd": "pytest", "max_output": n}, "3 passed")),
    "limit in a query": ("creeping_argument", lambda n: ("sql", f"SELECT * FROM t LIMIT {n + 10}", "0 rows")),
    "punctuation": ("creeping_argument", lambda n: ("search", {"q": "why" + "?" * n}, "No results")),
    "ever new courtesies": ("courtesies", lambda n: ("tell", {"to": "qa", "text": THANKS[n % 5]}, REPLIES[n % 4])),
    "courtesies all round": ("courtesies", lambda n: ("tell", {"to": NAMES[n % 2], "text": THANKS[n % 5]}, "Cheers!")),
}

HEALTHY = {
    "slow percentage": same_call(lambda n: f"{n // 12}% complete"),
    "a bare counter": same_call(lambda n: 1_000_000 + n),
    "a counter that slows down": same_call(lambda n: str(min(n, 3) + n // 15)),
    "a queue position": same_call(lambda n: {"status": "queued", "position": 9 - n // 10, "error": None}),
    "elapsed time": same_call(lambda n: f"still running, elapsed {n * 5}s"),
    "a countdown": same_call(lambda n: f"ETA 00:{59 - n:02}"),
    "phases": same_call(lambda n: ["pending", "provisioning", "starting", "running"][n // 15]),
    "progress with failures": same_call(lambda n: f"processing: {n // 10} done, 2 failed"),
    "progress without errors": same_call(lambda n: f"0 errors, synced up to 10:{n:02}:00"),
    "a resumed download": same_call(lambda n: f"timed out after {1_000_000 * (n + 1)} bytes"),
    "fewer failures": same_call(lambda n: f"{60 - n} failed, {n} passed in 1.5s"),
    "numbered failures": same_call(lambda n: f"rejected invoice_{1000 + n}"),
    "a clock": same_call(lambda n: f"2026-03-01T10:00:{n:02}Z"),
    "new ids": same_call(lambda n: str(uuid.UUID(digest(n, 32)))),
    "a queue of ids": same_call(lambda n: f"deleted message {digest(n)}"),
    "change in the middle": same_call(lambda n: "Error log\n" + "." * 9000 + NAMES[n] + "." * 9000),
    "screenshots": same_call(lambda n: [{"type": "text", "text": "ok"}, {"type": "image", "data": digest(n)}]),
    "sleep and poll": lambda n: [("shell", {"command": "sleep 30"}, ""), ("build", {}, f"stage {n // 10}")],
    "several jobs": lambda n: ("job", {"id": n % 4}, f"running, step {n // 24}"),
    "waiting for a server": lambda n: [("wait", {"s": 2}, "ok"), ("ping", {}, "refused" if n < 12 else f"{n} up")],
    "numbered files": lambda n: ("write_file", {"path": f"part_{n}.txt", "text": "x"}, "ok"),
    "numbered ids": lambda n: ("close_ticket", {"ticket": 1000 + n}, {"success": True}),
    "numbered lines": lambda n: ("comment_out", {"path": "a.py", "start": n, "end": n + 1}, "Commented."),
    "numbered commands": lambda n: ("shell", {"command": f"rm shard-{n}.tmp"}, ""),
    "request ids": lambda n: ("approve", {"request_id": n, "reason": "fine"}, "Error: already approved"),
    "deadlines": lambda n: ("create_task", {"title": "review", "deadline": f"day {n}"}, "ok"),
    "chunks": lambda n: ("upload", {"file": "a.iso", "offset": n * 4096}, "202"),
    "pages to rotate": lambda n: ("rotate", {"file": "a.pdf", "page": n}, None),
    "long acknowledgements": lambda n: ("grant", {"user": "bo", "project": n}, "Access is now open. " * 9),
    "an audit": lambda n: ("get_config", {"cluster": "a", "node": n}, SOURCE),
    "different searches": lambda n: ("grep", {"pattern": NAMES[n], "limit": n}, "no matches"),
    "numbered searches": lambda n: ("search", {"q": f"CVE-2026-{1000 + n}"}, []),
    "searching each page": lambda n: ("search_page", {"q": "tax", "page": n}, "no matches"),
    "searching each year": lambda n: ("search", {"start_year": 1960 + n, "end_year": 1961 + n}, []),
    "searching each hour": lambda n: ("list", {"start": 1_760_000_000 + n, "end": 1_760_000_001 + n}, []),
    "missing records": lambda n: ("get_user", {"id": n}, f"Error 404 (request {digest(n)})"),
    "closed ports": lambda n: ("probe", {"host": "db", "port": 5400 + n}, "connection refused"),
    "shoe sizes": lambda n: ("stock", {"sku": "boot", "size": 20 + n}, "unavailable"),
    "paging": lambda n: ("list", {"offset": n * 50, "limit": 50}, [{"id": n}]),
    "edit and test": lambda n: [("edit", {"text": NAMES[n]}, "ok"), ("test", {}, "1 failed")],
    "edit, lint and test": lambda n: [("edit", {"line": n}, "ok"), ("lint", {}, "clean"), ("test", {}, "1 failed")],
    "tuning": lambda n: [("set", {"timeout": n}, "ok"), ("bench", {}, f"{900 + n} requests a second")],
    "a few retries each": lambda n: [("fetch", {"url": NAMES[n]}, f"error {digest(k)}") for k in range(5)],
    "backing off": lambda n: [("fetch", {"url": NAMES[n], "timeout": 2**k}, "503, try again") for k in range(8)],
    "scrolling": lambda n: [*[("computer", {"action": "scroll"}, "ok")] * 12, ("look", {}, NAMES[n])],
    "thinking": lambda n: ("think", {"thought": NAMES[n]}, "noted " * 20),
    "reasoning in steps": lambda n: ("think", {"reasoning": NAMES[n], "more": True}, "noted"),
    "a series of limits": lambda n: ("set_quota", {"user": "bo", "limit": n}, "ok"),
    "thanking each customer": lambda n: ("mail", {"to": NAMES[n], "text": "Thank you!"}, "You're welcome!"),
    "polite work": lambda n: ("tell", {"text": f"Thanks! Now review {NAMES[n]}."}, "Happy to help."),
    "polite answers": lambda n: ("tell", {"text": "Thanks, next!"}, f"My pleasure. Item {n} is it."),
}


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["id"])
def test_recorded_cases(case):
    loop = first_loop((step["tool"], step["args"], step["result"]) for step in case["steps"])
    assert bool(loop) == (case["label"] == "loop")


@pytest.mark.parametrize("name", STUCK)
def test_stuck_runs_are_flagged_within_twenty_steps(name):
    kind, make = STUCK[name]
    assert first_loop(run(make, 20)).kind == kind


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_runs_pass(name):
    assert first_loop(run(HEALTHY[name], 60)) is None
