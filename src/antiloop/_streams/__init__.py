"""Reading, guarding and closing streams."""
