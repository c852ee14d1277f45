"""Detection state for live streams, and the events that it gives rise to."""
