"""The commands that work on an open session, written once for every interface.

table.py lists them. The terminal and the editor offer each as a slash command, and the subcommands
call the same functions.
"""
