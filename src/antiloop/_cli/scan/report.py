"""Show a scan's results as they come: for people, or as JSON."""

import json
from dataclasses import asdict

from rich.console import Console
from rich.text import Text

from antiloop._cli.scan.items import Cut, Problem, Scanned, Totals
from antiloop._cli.terminal import printable

_SAMPLE_SHOWN = 160
# A wrong --field makes a problem of every line.
_PROBLEMS_LISTED = 100


class Report:
    """Counts the results and prints them for people. Problems go to standard error."""

    def __init__(self, out: Console, errors: Console) -> None:
        self.totals = Totals()
        self._out, self._errors = out, errors
        self._problems: list[dict[str, object]] = []

    def add(self, file: str, result: Scanned | Problem) -> None:
        if isinstance(result, Problem):
            self._add_problem(file, result)
            return
        self.totals.outputs += 1
        self.totals.chars += result.chars
        if result.cut:
            self._show_cut(file, result, result.cut)
            self.totals.loops += 1
            self.totals.saved_chars += result.saved

    def finish(self) -> None:
        totals = self.totals
        size = f"{_count(totals.chars, 'character')}, {_count(totals.files, 'file')}"
        scanned = f"{_count(totals.outputs, 'output')} ({size})"
        if totals.loops:
            saving = f"{totals.saved_chars:,} characters ({totals.saved_chars / totals.chars:.0%})"
            summary = f"{_count(totals.loops, 'loop')} in {scanned}.\nCutting would have saved {saving}."
        else:
            summary = f"No loops in {scanned}." if totals.outputs else "Nothing was scanned."
        self._out.print(Text(summary, "bold"))
        if totals.problems:
            self._out.print(
                Text(f"The scan is incomplete: {_count(totals.problems, 'problem')} with the input.", "red")
            )

    def _add_problem(self, file: str, problem: Problem) -> None:
        self.totals.problems += 1
        if self.totals.problems <= _PROBLEMS_LISTED:
            self._problems.append({"file": file, "line": problem.line, "message": problem.message})
            place = f"{file}:{problem.line}" if problem.line else file
            self._errors.print(Text.assemble((printable(place), "red"), ": ", printable(problem.message)))
        elif self.totals.problems == _PROBLEMS_LISTED + 1:
            self._errors.print(Text("Further problems are only counted."))

    def _show_cut(self, file: str, result: Scanned, cut: Cut) -> None:
        output, loop = result.output, cut.loop
        part = " ".join(filter(None, [output.path, "" if output.channel == "text" else output.channel, output.tool]))
        copies = f", {loop.repeats:,} copies of {_count(loop.period, 'character')}" if loop.period else ""
        sample = loop.sample[:_SAMPLE_SHOWN] + ("..." if len(loop.sample) > _SAMPLE_SHOWN else "")
        self._out.print(
            Text.assemble(
                (printable(f"{file}:{cut.line}"), "bold"),
                printable(f": {part}: " if part else ": "),
                (loop.kind, "yellow"),
                f"{copies}\n  starts at character {loop.onset:,}, cut at {loop.detected_at:,} of {result.chars:,}",
                f", saving {result.saved:,}\n  ",
                (("..." if loop.onset > len(cut.lead_in) else "") + printable(cut.lead_in), "dim"),
                # The marks survive a pipe, which the colour does not.
                (f">>>{printable(sample)}<<<", "yellow"),
                "\n",
            )
        )


class JsonReport(Report):
    """Writes one JSON object, a loop at a time. It is pure ASCII, so it holds no raw control character."""

    _OPENING = '{"loops": ['

    def finish(self) -> None:
        opening = "\n" if self.totals.loops else self._OPENING
        problems, totals = json.dumps(self._problems), json.dumps(asdict(self.totals))
        print(f'{opening}],\n"problems": {problems},\n"totals": {totals}}}', file=self._out.file, flush=True)

    def _show_cut(self, file: str, result: Scanned, cut: Cut) -> None:
        output = result.output
        place = {"file": file, "line": cut.line, "path": output.path, "channel": output.channel, "tool": output.tool}
        entry = place | asdict(cut.loop) | {"chars": result.chars, "saved_chars": result.saved}
        self._out.file.write(f"{',' if self.totals.loops else self._OPENING}\n{json.dumps(entry)}")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
