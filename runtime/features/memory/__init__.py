"""Stores facts that the user saved, and recalls them in later sessions."""
