"""Tools from MCP servers: the config file, and the client."""
