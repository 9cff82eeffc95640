"""The loop and the public API."""

from refold.events.errors import RefoldError
from refold.runtime.features.mcp.config import McpServer
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.permissions.questions import Approver, Decision, Question
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.session.session import Answer, Session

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
