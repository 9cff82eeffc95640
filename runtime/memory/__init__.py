"""Memory across sessions: facts that the user saved, and their recall into a conversation."""

from refold.runtime.memory.file import Memory
from refold.runtime.memory.store import Memories

__all__ = ["Memories", "Memory"]
