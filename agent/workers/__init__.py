"""One process that runs many agents, as a folder or Temporal says that they are due."""
