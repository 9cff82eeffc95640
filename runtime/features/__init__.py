"""The optional features of a session, one in each folder. registry.py lists them."""
