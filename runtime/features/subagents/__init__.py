"""Subagents, which are sessions with their own logs. Start reading at `delegation.py`."""
