"""Parse shell commands, and work out what they would do."""
