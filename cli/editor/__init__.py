"""`refold acp`: the Agent Client Protocol, for editors. docs/editors.md is the manual.

server          the process: routing, errors, and the end of it all
wire            lines of JSON on stdin and stdout
agent           the protocol's methods, and our own
editor_session  one open session, as the editor drives it
updates         its events as updates
calls           how a tool call looks
approvals       a question as a permission request
prompts         content blocks as a prompt
menus           the modes, models and commands on offer
"""
