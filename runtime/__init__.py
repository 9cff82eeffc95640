"""The loop and the public API."""

from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.session import Answer, Session

__all__ = ["Answer", "ModelChoice", "Session"]
