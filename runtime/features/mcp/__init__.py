"""Tools and prompts from MCP servers. Only connection.py and its imports load the `mcp` package."""
