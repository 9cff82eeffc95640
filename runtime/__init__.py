"""The loop and the public API."""

from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.permissions.questions import Approver, Decision, Question
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.session import Answer, Session

__all__ = ["AccessChoice", "Answer", "Approver", "Decision", "ModelChoice", "Question", "Session"]
