"""The subcommands, a few related ones to a module. `SECTIONS` in ../app.py lists them.

`refold --help` imports them all, so each imports what is heavy only when it runs.
"""
