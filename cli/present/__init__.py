"""Turns events and results into view records and text. Nothing in this package prints."""
