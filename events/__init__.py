"""Defines the data: event types, the log, the blob store, the reducer and read-only views."""

VERSION = "0.2.0"
FORMAT = 2  # Raise this whenever a new field or event would change the state that a log reduces to.
