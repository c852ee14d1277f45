"""Loops in an agent's tool calls."""

from antiloop._detection.steps.detector import REPLAY_STEPS, StepDetector, worth_replaying

__all__ = ["REPLAY_STEPS", "StepDetector", "worth_replaying"]
