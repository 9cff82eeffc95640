"""Read-only views of a log: its timeline, audit and usage."""
