"""Find and hash the files that the agent may not change, or whose changes are reported."""
