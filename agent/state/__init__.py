"""Define an agent's state, the events that change it, and how they do. Nothing here does I/O."""
