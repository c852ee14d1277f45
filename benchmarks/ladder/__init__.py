"""Measure what a retry ladder recovers, and at what cost, on a real model that loops."""
