"""Renders a session or an eval as a single HTML file."""
