"""The public API for importing other agents' sessions. See docs/importing.md."""

from refold.runtime.sharing.importers import Converted, convert

__all__ = ["Converted", "convert"]
