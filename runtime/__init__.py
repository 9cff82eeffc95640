"""The loop and the public API."""

from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.session import Answer, Session
from refold.runtime.workbench import AccessChoice, Decision, Question

__all__ = ["AccessChoice", "Answer", "Decision", "ModelChoice", "Question", "Session"]
