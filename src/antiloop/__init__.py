"""Detect a language model repeating itself, cancel the generation, report it and retry."""

from antiloop._detection.detector import Detector
from antiloop._detection.loop import Loop
from antiloop._detection.policy import Policy
from antiloop._detection.steps import StepDetector
from antiloop._retry.api import retry, retry_stream, retry_stream_sync, retry_sync
from antiloop._sampling.ladder import Ladder
from antiloop._sampling.settings import Sampling, Step
from antiloop._service.error import RepetitionError
from antiloop._service.event import RepetitionDetected
from antiloop._service.service import DetectorService
from antiloop._streams.guard import guard
from antiloop._streams.guard_sync import guard_sync

__all__ = [
    "Detector",
    "DetectorService",
    "Ladder",
    "Loop",
    "Policy",
    "RepetitionDetected",
    "RepetitionError",
    "Sampling",
    "Step",
    "StepDetector",
    "guard",
    "guard_sync",
    "retry",
    "retry_stream",
    "retry_stream_sync",
    "retry_sync",
]
