"""The subcommands, with related ones in the same module. `SECTIONS` in ../app.py lists them.

`refold --help` imports them all, so each imports what is heavy only when it runs.
"""
