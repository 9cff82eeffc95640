"""The table of actions. Each is a slash command in the terminal and in editors."""

from typing import Any

from refold.cli.actions import context, history, project, revert, sessions, work
from refold.cli.actions.action import Action

_ALL: tuple[Action[Any, Any], ...] = (
    history.UNDO,
    history.REDO,
    revert.REVERT,
    revert.HUNKS,
    revert.SHOW,
    context.PLAN,
    context.TEAM,
    work.UNTIL,
    work.BACKGROUND,
    context.COMPACT,
    context.EXCLUDE,
    project.SEARCH,
    project.GRAPH,
    project.SAVE,
    project.MEMORY,
    sessions.FIND,
    sessions.MERGE,
)
ACTIONS = {action.name: action for action in _ALL}
