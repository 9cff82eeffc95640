"""Write, read, verify and salvage the log of a session."""
