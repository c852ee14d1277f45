"""The consoles and the progress bar of a scan."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from antiloop._cli.scan.source import STDIN
from antiloop._cli.terminal import printable


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit with 1, which here means that loops were found.
        raise BrokenPipeError


class Display:
    def __init__(self, *, raw_output: bool) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # model text need not fit the locale's encoding
        self.errors = _Console(stderr=True, soft_wrap=True)
        shares_screen = sys.stdout.isatty() and sys.stderr.isatty()
        self._has_bar = sys.stderr.isatty() and not (shares_screen and raw_output)
        # Only what goes through the bar's own console stays clear of the bar.
        self.out = self.errors if shares_screen and self._has_bar else _Console(soft_wrap=True)

    @contextmanager
    def progress(self, name: str) -> Iterator[Callable[[int], None]]:
        """Show a bar while `name` is read. Yields the function that advances it by some bytes."""
        if not self._has_bar or (name == STDIN and sys.stdin.isatty()):
            yield lambda _: None
            return
        columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn()
        with Progress(*columns, console=self.errors, transient=True, redirect_stdout=False) as bar:
            size = os.path.getsize(name) if name != STDIN and os.path.isfile(name) else None
            task = bar.add_task(printable(os.path.basename(name)), total=size)
            yield lambda amount: bar.advance(task, amount)
