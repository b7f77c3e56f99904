"""Full-text search on SQLite FTS5: of what users said, of findings, and of history."""
