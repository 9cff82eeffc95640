"""Read and write the files of a workspace. docs/patches.md describes the two exported functions."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refold.sandbox.files.transaction import finish_write, write_changes

__all__ = ["finish_write", "write_changes"]

if not TYPE_CHECKING:  # Imported on first use, because start-up only needs the readers.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("refold.sandbox.files.transaction"), name)
