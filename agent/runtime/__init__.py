"""Open an agent, run its loop, and close it."""
