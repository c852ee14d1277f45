"""The default way to find a loop in text. `monitor.py` shows how the parts fit."""
