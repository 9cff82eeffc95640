"""The demo's stand-in for a model."""

from collections.abc import Iterable

from refold.runtime.testing import Call, Reply, ScriptedModel


def scripted(replies: Iterable[tuple[str, str, dict[str, object]]]) -> ScriptedModel:
    """Each reply is what it says, the tool that it calls, if any, and the arguments."""
    return ScriptedModel(
        *(Reply(text, [Call(tool, arguments)] if tool else ()) for text, tool, arguments in replies)
    )
