"""Read and write the files of a workspace. docs/patches.md describes the two exported functions."""

from refold.sandbox.files.transaction import settle_changes, write_changes

__all__ = ["settle_changes", "write_changes"]
