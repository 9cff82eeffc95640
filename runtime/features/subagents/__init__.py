"""Subagents: each is the same loop with a log of its own. Start reading at `delegation.py`."""
