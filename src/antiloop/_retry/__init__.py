"""Running a call again after a loop."""
