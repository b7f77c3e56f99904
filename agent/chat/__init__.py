"""A conversation that reads and updates a user's memory."""
