"""Memory across sessions: facts that the user saved, and their recall into a conversation."""
