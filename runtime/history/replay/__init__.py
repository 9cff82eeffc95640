"""Replay a recorded session with the current code, without a key or network."""
