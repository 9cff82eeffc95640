"""MCP servers. docs/mcp.md is the manual.

config      which servers there are, from our settings and other agents'
servers     a session's servers, and the tools that they add to it
status      what is known of one: its state, tools, prompts and log
connection  one running server. Only this, and what it imports, loads the `mcp` package
transports  how one is reached: a process, or HTTP
watchdog    the small program that ends a server when refold ends
specs       a server's tools, made fit for every provider
content     what a server returns, as text and images
"""
