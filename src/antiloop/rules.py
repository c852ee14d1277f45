"""Opt-in rules for `Policy(rules=...)`: three published methods, and the protocols for writing your own."""

from antiloop._detection.published.circuit_breaker import CircuitBreaker
from antiloop._detection.published.suffix_repeats import SuffixRepeats
from antiloop._detection.published.token_cycles import TokenCycles
from antiloop._detection.rule import Rule, Watcher

__all__ = ["CircuitBreaker", "Rule", "SuffixRepeats", "TokenCycles", "Watcher"]
