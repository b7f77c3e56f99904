"""The folder that an agent works in: what it may touch there, and the history of its files."""
