"""Tells the model the date, and the state of the git repository."""
