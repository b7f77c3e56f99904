"""An agent as a person looks at it. All of this only reads, so it works while the agent runs."""
