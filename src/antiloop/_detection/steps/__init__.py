"""Loops in an agent's tool calls."""

from antiloop._detection.steps.detector import REPLAY_STEPS, StepDetector

__all__ = ["REPLAY_STEPS", "StepDetector"]
