"""Keeps a turn going until a command of the user's passes."""
