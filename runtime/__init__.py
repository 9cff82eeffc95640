"""The public Python API. Names are imported on first use, so that inner modules load alone."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refold.events.errors import RefoldError as RefoldError
    from refold.runtime.api import Session as Session
    from refold.runtime.api import merge_worktree as merge_worktree
    from refold.runtime.config.settings import McpServer as McpServer
    from refold.runtime.history.session_search import search_sessions as search_sessions
    from refold.runtime.permissions.modes import AccessChoice as AccessChoice
    from refold.runtime.permissions.questions import Approver as Approver
    from refold.runtime.permissions.questions import Decision as Decision
    from refold.runtime.permissions.questions import Question as Question
    from refold.runtime.providers.catalog import ModelChoice as ModelChoice
    from refold.runtime.session.turns import Answer as Answer
else:
    _MODULES = {
        "AccessChoice": "runtime.permissions.modes",
        "Answer": "runtime.session.turns",
        "Approver": "runtime.permissions.questions",
        "Decision": "runtime.permissions.questions",
        "McpServer": "runtime.config.settings",
        "ModelChoice": "runtime.providers.catalog",
        "Question": "runtime.permissions.questions",
        "RefoldError": "events.errors",
        "Session": "runtime.api",
        "merge_worktree": "runtime.api",
        "search_sessions": "runtime.history.session_search",
    }
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"refold.{_MODULES[name]}"), name)
