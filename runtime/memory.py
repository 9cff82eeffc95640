"""The public API for memory across sessions. See docs/memory.md."""

from refold.runtime.features.memory.storage import Memory
from refold.runtime.features.memory.store import Memories

__all__ = ["Memories", "Memory"]
