"""A scripted model, for testing tools and prompts in process, with no key or network."""

from refold.runtime.testing.model import Call, HttpError, Reply, ScriptedModel, patch, shell

__all__ = ["Call", "HttpError", "Reply", "ScriptedModel", "patch", "shell"]
