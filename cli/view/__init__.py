"""`view`: a session as one HTML file, to read and to share."""

from refold.cli.view.command import view

__all__ = ["view"]
