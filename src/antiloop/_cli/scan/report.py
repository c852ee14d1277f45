"""Show a scan's results as they come, for people or as JSON, with a progress bar beside them.

Everything that comes from a log goes through `printable` or `json.dumps`, so that it cannot steer the terminal.
"""

import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from antiloop._cli.scan.files import STDIN, Problem
from antiloop._cli.scan.replay import Cut, Scanned
from antiloop._cli.terminal import printable
from antiloop._core.events import unit_of

_SAMPLE_SHOWN = 160
# A wrong --field makes a problem of every line.
_LISTED = 100
_LEFT_OUT_SHOWN = 3


@dataclass(slots=True)
class Totals:
    files: int = 0
    outputs: int = 0
    chars: int = 0
    loops: int = 0
    saved_chars: int = 0
    problems: int = 0


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit with 1, which here means that loops were found.
        raise BrokenPipeError


class Report:
    """Counts the results and prints them for people. Problems go to standard error."""

    _WRITES_RAW = False

    def __init__(self, *, explain: bool) -> None:
        self.totals = Totals()
        self.left_out: list[str] = []
        self._explain = explain
        self._undecided = 0
        self._problems: list[dict[str, object]] = []
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # Model text need not fit the locale's encoding.
        self._errors = _Console(stderr=True, soft_wrap=True)
        shares_screen = sys.stdout.isatty() and sys.stderr.isatty()
        self._has_bar = sys.stderr.isatty() and not (shares_screen and self._WRITES_RAW)
        # Only what goes through the bar's own console stays clear of the bar.
        self._out = self._errors if shares_screen and self._has_bar else _Console(soft_wrap=True)

    @contextmanager
    def progress(self, name: str) -> Iterator[Callable[[int], None]]:
        """Show a bar while `name` is read. Yields the function that advances it by some bytes."""
        if not self._has_bar or (name == STDIN and sys.stdin.isatty()):
            yield lambda _: None
            return
        columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn()
        with Progress(*columns, console=self._errors, transient=True, redirect_stdout=False) as bar:
            size = os.path.getsize(name) if name != STDIN and os.path.isfile(name) else None
            task = bar.add_task(printable(os.path.basename(name)), total=size)
            yield lambda amount: bar.advance(task, amount)

    def add(self, result: Scanned) -> None:
        totals = self.totals
        totals.outputs += result.outputs
        totals.chars += result.chars
        self._undecided += result.is_undecided
        for cut in result.cuts:
            self._show_cut(result.file, cut)
            totals.loops += 1
            totals.saved_chars += cut.saved

    def add_problem(self, file: str, problem: Problem) -> None:
        self.totals.problems += 1
        if self.totals.problems <= _LISTED:
            self._problems.append({"file": file, "line": problem.line, "message": problem.message})
            place = f"{file}:{problem.line}" if problem.line else file
            self._errors.print(Text.assemble((printable(place), "red"), ": ", printable(problem.message)))
        elif self.totals.problems == _LISTED + 1:
            self._errors.print(Text("Further problems are only counted."))

    def finish(self) -> None:
        totals = self.totals
        size = f"{_count(totals.chars, 'character')}, {_count(totals.files, 'file')}"
        scanned = f"{_count(totals.outputs, 'output')} ({size})"
        if totals.loops:
            summary = f"{_count(totals.loops, 'loop')} in {scanned}."
            if totals.saved_chars:
                share = totals.saved_chars / totals.chars
                summary += f"\nCutting would have saved {totals.saved_chars:,} characters ({share:.0%})."
        elif not totals.outputs:
            summary = "Nothing was scanned."
        elif totals.problems or self._undecided:
            summary = f"Scanned {scanned} without finding a loop."
        else:
            summary = f"No loops in {scanned}."
        self._out.print(Text(summary, "bold"))
        if self._undecided:
            undecided = _count(self._undecided, "output")
            self._out.print(Text(f"Undecided: {undecided} that a guard had cut before this scan could judge."))
        if self.left_out:
            names = ", ".join(self.left_out[:_LEFT_OUT_SHOWN])
            more = len(self.left_out) - _LEFT_OUT_SHOWN
            self._out.print(
                Text(f"Left out as hidden or media: {printable(names)}{f' and {more:,} more' * (more > 0)}")
            )
        if totals.problems:
            problems = _count(totals.problems, "problem")
            self._out.print(Text(f"The scan is incomplete: {problems} with the input.", "red"))

    def _show_cut(self, file: str, cut: Cut) -> None:
        loop = cut.loop
        unit = unit_of(loop.kind, cut.channel)
        part = " ".join(filter(None, [cut.path, "" if cut.channel == "text" else cut.channel, cut.tool]))
        copies = f", {loop.repeats:,} copies of {_count(loop.period, unit)}" if loop.period else ""
        saving = {"character": f", saving {cut.saved:,}", "call": f", saving {_count(cut.saved, 'character')}"}
        sample = loop.sample[:_SAMPLE_SHOWN] + ("..." if len(loop.sample) > _SAMPLE_SHOWN else "")
        is_later = unit == "character" and loop.onset > len(cut.lead_in)
        self._out.print(
            Text.assemble(
                (printable(f"{file}:{cut.line}"), "bold"),
                printable(f": {part}: " if part else ": "),
                (loop.kind, "yellow"),
                f"{copies}\n  starts at {unit} {loop.onset:,}, cut at {loop.detected_at:,} of {cut.length:,}",
                f"{saving.get(unit, '')}\n  ",
                (("..." if is_later else "") + printable(cut.lead_in), "dim"),
                # The marks survive a pipe, which the colour does not.
                (f">>>{printable(sample)}<<<", "yellow"),
                "\n",
                _explanation(cut) if self._explain else "",
            )
        )


class JsonReport(Report):
    """Writes one JSON object, a loop at a time. It is pure ASCII, so it holds no raw control character."""

    _WRITES_RAW = True
    _OPENING = '{"loops": ['

    def finish(self) -> None:
        rest = {
            "problems": self._problems,
            "left_out": self.left_out[:_LISTED],
            "undecided": self._undecided,
            "totals": asdict(self.totals),
        }
        members = "".join(f',\n"{key}": {json.dumps(value)}' for key, value in rest.items())
        opening = "\n" if self.totals.loops else self._OPENING
        print(f"{opening}]{members}}}", file=self._out.file, flush=True)

    def _show_cut(self, file: str, cut: Cut) -> None:
        loop = asdict(cut.loop)
        why = {"reason": loop.pop("reason") or cut.loop.kind, "finish_reason": cut.ending, "has_prompt": cut.has_prompt}
        place = {"file": file, "line": cut.line, "path": cut.path, "channel": cut.channel, "tool": cut.tool}
        entry = place | loop | {"chars": cut.chars, "saved_chars": cut.saved} | (why if self._explain else {})
        self._out.file.write(f"{',' if self.totals.loops else self._OPENING}\n{json.dumps(entry)}")


def _explanation(cut: Cut) -> str:
    known = ["with the prompt" if cut.has_prompt else "without a prompt"]
    if cut.channel != "steps":
        known.append(
            f"with the finish reason {cut.ending[:_SAMPLE_SHOWN]}" if cut.ending else "without a finish reason"
        )
    return f"  why: {printable(cut.loop.reason or cut.loop.kind)}\n  judged {printable(' and '.join(known))}\n"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
