"""A conversation that draws on a user's memory, and adds to it."""
