"""What a request is sampled with, and how that changes after a loop. No I/O, no framework."""
