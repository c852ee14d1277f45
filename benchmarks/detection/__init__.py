"""Fitting and measuring the default text detector."""
