"""Deciding whether text or tool calls repeat. No I/O, no async, no framework."""
