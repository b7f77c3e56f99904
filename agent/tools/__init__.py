"""Offer tools to a model: the built-in ones, the user's own, and those of MCP servers."""
