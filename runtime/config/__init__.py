"""The formats of the settings files, and their parsers."""
