"""Inspect and change a session's history: rollback, fork, diff, blame, bisect and replay."""
