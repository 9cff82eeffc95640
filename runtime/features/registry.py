"""The list of features. Adding or removing a feature changes one line here."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from refold.runtime.config.settings import McpServer
from refold.runtime.session.feature import Plugin, find_tool
from refold.runtime.session.session import Session
from refold.runtime.tools.tool import Tool


def default_features(
    *,
    mcp_servers: Mapping[str, McpServer] | None = None,
    configured_servers: bool = True,
    memory: bool | None = None,
) -> list[Plugin]:
    """Return the features of a session, in the order in which they are called."""
    servers = {"given": mcp_servers or {}, "configured": configured_servers}
    return [
        _plugin("subagents", lambda session: not session.parent, commands=("plan", "team")),
        _plugin("search", lambda session: session.access.harness == "safe"),
        _plugin("web", lambda session: session.access.web),
        _plugin("mcp", lambda session: not session.parent, options=servers),
        _plugin("surroundings", lambda session: not session.parent),
        _plugin("until", _has_had_a_check),
        _plugin("hooks", _has_hooks),
        _plugin("memory", lambda session: _may_recall(session, memory)),
    ]


def builtin_tool(name: str) -> Tool | None:
    """Return the tool of the core or of a feature that has this name."""
    return find_tool(name, default_features())


def _plugin(name: str, when: Callable[[Session], object], **fields: Any) -> Plugin:
    """Describe the class `NameFeature` in `features/name/feature.py`."""
    class_name = f"{name.title().replace('_', '')}Feature"
    return Plugin(name, f"{__package__}.{name}.feature:{class_name}", when, **fields)


def _has_hooks(session: Session) -> bool:
    if session.project.layers.hooks:
        return True
    is_on = session.settings.values.hooks != "off"
    return is_on and any(skill.hooks for skill in session.instructions.skills.values())


def _has_had_a_check(session: Session) -> bool:
    state = session.state if session.journal.started else None
    return bool(state and (state.authority.until or "until" in state.conversation.standing_notes))


def _may_recall(session: Session, chosen: bool | None) -> bool:
    if session.parent or not (session.settings.values.memory if chosen is None else chosen):
        return False
    try:
        size = os.path.getsize(session.home.memories)
    except OSError:
        return False
    # An emptied file matters to a conversation that was given the memories that it held.
    return bool(size or (session.journal.started and session.state.conversation.prompts))
