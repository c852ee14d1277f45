"""The HTTP response under a model call: reading it, finding it and closing it."""
