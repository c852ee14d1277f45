"""The default way to find a loop in text. `watch.py` shows how the parts fit."""
