"""Adds the `delegate` tool to a session, and the prompts `/plan TASK` and `/team TASK`."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import get_args

from msgspec.structs import replace

from refold.events.errors import UsageError
from refold.events.types import ContextAdded, Event
from refold.events.values import Role
from refold.runtime.features.subagents.arguments import DelegateArguments
from refold.runtime.features.subagents.role_names import offered_roles
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.session.feature import Feature, command_in
from refold.runtime.session.session import Session
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext

_DRAFT = (
    "The user wants this done as a graph of tasks. Look at the project as far as you need to, and "
    "change nothing yourself. Then submit the graph as one delegate call{}: that call is your "
    "plan, and it runs once it is accepted. Give each task an id, a text that stands alone, and "
    "in `after` the tasks that it builds on. Tasks that edit the same lines must not run side by "
    "side. A small job is one task. Verify the result, and report."
)

DELEGATE = Tool(
    "delegate",
    "Give large, separable tasks to subagents, four at a time. Do small tasks yourself. A subagent "
    "sees only its task and the results of the ids in after, so write each task to stand alone. "
    "Explorers and reviewers only read. The others work in copies of the project, and their "
    "changes are merged into yours: verify them. review has each change reviewed first. resume "
    "continues tasks that were stopped.",
    DelegateArguments,
    kind="delegate",
    title=lambda _: "Delegate tasks to subagents",
    claude_names=("Agent", "Task"),
)


class SubagentsFeature(Feature):
    TOOLS = (DELEGATE,)

    def __init__(self, session: Session) -> None:
        self._session = session

    def tools(self) -> Iterable[Tool]:
        if self._session.access.harness == "bash":
            return []
        tool = replace(DELEGATE, run=self._delegate, recover=self._recover)
        if (roles := list(offered_roles(self._session))) == list(get_args(Role)):
            return [tool]
        if not roles:
            return []
        schema = deepcopy(DELEGATE.spec.parameters)
        schema["properties"]["tasks"]["items"]["properties"]["role"]["enum"] = roles
        return [replace(tool, parameters=schema)]

    def notes(self) -> Mapping[str, str]:
        if DELEGATE.name in self._session.tools and (roles := self._session.instructions.roles):
            from refold.runtime.project.roles import listing

            return {"roles": listing(roles)}
        was_told = "roles" in self._session.state.conversation.standing_notes
        return {"roles": "delegate has only its built-in roles now."} if was_told else {}

    def prompt_events(self, prompt: str) -> Iterable[Event]:
        command = command_in(prompt, self._session.features.plugins)
        if command not in ("plan", "team"):
            return ()
        if self._session.access.harness == "bash":
            raise UsageError(f"/{command} needs subagents, which the bash harness does not offer")
        if self._session.approver:  # Nothing may change until the user has accepted the graph.
            self._session.set_access(AccessChoice(permission="plan"))
        review = ", with review set" if command == "team" else ""
        return [ContextAdded(topic=command, text=_DRAFT.format(review))]

    async def _delegate(self, _: ToolContext, call: ActiveCall, given: DelegateArguments) -> None:
        from refold.runtime.features.subagents.delegation import delegate

        await delegate(self._session, call, given)

    async def _recover(self, call: ActiveCall) -> None:
        from refold.runtime.features.subagents.delegation import recover

        await recover(self._session, call)
