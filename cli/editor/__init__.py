"""`refold acp`: the Agent Client Protocol, for editors. docs/editors.md is the manual.

server          the process: routing, errors and shutdown
wire            lines of JSON on stdin and stdout
agent           the protocol's methods, and our own
editor_session  one open session and its slash commands
updates         converts view records to session updates
calls           converts tool calls
approvals       converts questions to permission requests
prompts         converts content blocks to a prompt
menus           the modes, models and commands that the editor offers
"""
