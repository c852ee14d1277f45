"""The options and exit codes of `antiloop scan`."""

import argparse
import os
import sys
from typing import get_args

from antiloop._cli.scan.display import Display
from antiloop._cli.scan.file import scan_file
from antiloop._cli.scan.formats import Format
from antiloop._cli.scan.report import JsonReport, Report
from antiloop._cli.scan.source import STDIN, read_blocks
from antiloop._detection.policy import Policy, Sensitivity

CLEAN, LOOPS, BAD_INPUT, BROKEN_PIPE = 0, 1, 2, 141


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Exit codes: {CLEAN} no loops, {LOOPS} loops, {BAD_INPUT} some input could not be scanned."
    parser.add_argument("files", nargs="*", metavar="FILE", help="text, JSON Lines or JSON; - or none: standard input")
    parser.add_argument("--field", metavar="PATH", help="where a record holds the output, such as result.answers.0")
    parser.add_argument("--format", choices=get_args(Format), help="default: by the file's suffix and first lines")
    parser.add_argument("--encoding", type=_encoding, default="utf-8-sig", help="default: UTF-8")
    parser.add_argument(
        "--sensitivity", choices=get_args(Sensitivity), default=Policy().sensitivity, help="default: %(default)s"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the report")


def run(args: argparse.Namespace) -> int:
    if not args.files and sys.stdin.isatty():
        print("antiloop scan: name a file, or pipe text in", file=sys.stderr)
        return BAD_INPUT
    try:
        return _scan(args)
    except BrokenPipeError:
        # Python flushes standard output once more on exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE


def _scan(args: argparse.Namespace) -> int:
    policy, display = Policy(sensitivity=args.sensitivity), Display(raw_output=args.json)
    report = (JsonReport if args.json else Report)(display.out, display.errors)
    for name in args.files or [STDIN]:
        report.totals.files += 1
        with display.progress(name) as advance:
            blocks = read_blocks(name, args.encoding, advance)
            for result in scan_file(name, blocks, policy, file_format=args.format, field=args.field):
                report.add("<stdin>" if name == STDIN else name, result)
    report.finish()
    if report.totals.problems:
        return BAD_INPUT
    return LOOPS if report.totals.loops else CLEAN


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"unknown text encoding {name!r}") from None
    return name
