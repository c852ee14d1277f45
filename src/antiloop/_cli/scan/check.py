"""Run the detector over one output."""

from antiloop._cli.scan.items import Cut, Output, Scanned
from antiloop._cli.scan.source import BLOCK
from antiloop._detection.detector import Detector
from antiloop._detection.policy import Policy

_LEAD_IN = 60


def check(output: Output, policy: Policy) -> Scanned:
    """Reads on after a cut, to count what the cut would have saved."""
    detector, cut = Detector(policy), None
    recent, chars, lines = "", 0, 1
    for block in output.blocks:
        chars += len(block)
        if cut:
            continue
        recent = recent[-BLOCK:] + block
        lines += block.count("\n")
        if loop := detector.feed(block):
            dropped = chars - len(recent)
            onset = max(0, loop.onset - dropped)
            line = output.line or lines - recent.count("\n", max(0, loop.detected_at - 1 - dropped))
            cut = Cut(loop, line, lead_in=recent[max(0, onset - _LEAD_IN) : onset])
    return Scanned(output, chars, cut)
