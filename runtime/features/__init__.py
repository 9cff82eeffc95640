"""The optional features of a session, one in each folder."""
