"""What an agent is, the events that change it, and how. Nothing here does I/O."""
