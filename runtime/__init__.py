"""The public Python API. Names are imported on first use, so that inner modules load alone."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refold.runtime.api import (
        AccessChoice,
        Answer,
        Approver,
        Decision,
        McpServer,
        ModelChoice,
        Question,
        RefoldError,
        Session,
    )

__all__ = [
    "AccessChoice",
    "Answer",
    "Approver",
    "Decision",
    "McpServer",
    "ModelChoice",
    "Question",
    "RefoldError",
    "Session",
]

if not TYPE_CHECKING:  # Otherwise a type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("refold.runtime.api"), name)
