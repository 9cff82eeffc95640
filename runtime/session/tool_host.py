"""A session's side that faces the workspace: its tools, and what they may do."""

from typing import TYPE_CHECKING

from refold.events import types as ev
from refold.events.access import Access
from refold.events.errors import Command, UsageError
from refold.events.files import shown_path, some_paths
from refold.events.log.journal import Journal
from refold.events.state import State
from refold.events.values import ToolSpec
from refold.runtime.checkpointer import Checkpointer, OnWait
from refold.runtime.features.subagents.tool import DELEGATE
from refold.runtime.permissions import modes
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.permissions.questions import Approver, Decision, Question
from refold.runtime.project.config import ProjectConfig
from refold.runtime.project.keys import Keys
from refold.runtime.tools import tools_for
from refold.runtime.tools.external import ExternalTools
from refold.runtime.tools.runner import ToolRunner
from refold.runtime.tools.tool import SubagentContext, ToolContext
from refold.sandbox.exec import Sandbox
from refold.sandbox.exec.network.hosts import parse_host

if TYPE_CHECKING:
    from refold.runtime.features.hooks.hooks import Hooks


class ToolHost:
    """Logs nothing until `log_changes`, so that a choice which cannot work leaves no trace."""

    def __init__(
        self,
        project_config: ProjectConfig,
        session: str,
        keys: Keys,
        choice: AccessChoice,
        resumed: State | None,
        external_tools: ExternalTools,
    ) -> None:
        self.external_tools, self.project_config, self.layers = (
            external_tools,
            project_config,
            project_config.layers,
        )
        home, workspace, settings = (
            project_config.project.home,
            project_config.workspace,
            project_config.settings,
        )
        self._home, self._workspace, self._settings, self._keys = home, workspace, settings, keys
        self._always_hidden = project_config.always_hidden
        self._sandbox = Sandbox(
            workspace,
            home.folder,
            session,
            keys.command_environment,
            settings.values.sandbox_backend,
            image=settings.values.sandbox_image,
            secrets=keys.secrets,
            original=project_config.project.workspace,
            hidden_paths=project_config.project.hidden_paths,
            on_connection=lambda *connection: self.jobs.connected(*connection),
        )
        own = resumed.authority.access if resumed else None
        self._check_folders(choice, own)
        self.access = modes.choose(choice, own, settings.values)
        project_config.hidden = self.access.hidden
        self._warned = set(settings.warnings)  # An interface shows these when it opens.
        self.hooks: Hooks | None = None
        if not resumed or choice != AccessChoice():  # Else it can still be rolled back.
            self._check(self.access)

    def attach(
        self,
        journal: Journal,
        approver: Approver | None,
        on_wait: OnWait,
        subagent_context: SubagentContext | None,
    ) -> None:
        home, workspace, self._journal = self._home, self._workspace, journal
        self.checkpoints = Checkpointer(journal, home, workspace, on_wait)

        async def ask(question: Question) -> Decision:
            assert approver
            if self.hooks and question.kind != "trust":
                await self.hooks.notify(question)
            return await approver(question)

        self.context = context = ToolContext(
            journal,
            home,
            workspace,
            self._sandbox,
            self.checkpoints,
            self._settings,
            self._keys,
            ask if approver else None,
            subagent_context,
        )
        if self.layers.hooks and self._settings.values.hooks != "off":
            from refold.runtime.features.hooks import hooks

            self.hooks = hooks.Hooks(context, self.layers.hooks)
        self.runner, self.gate, self.jobs = (
            ToolRunner(context, self.hooks),
            context.gate,
            context.jobs,
        )
        self._added = context.added

    @property
    def tool_specs(self) -> tuple[ToolSpec, ...]:
        tools = (tools_for(self.access) | self._added).values()
        return tuple(
            tool.spec for tool in tools if self.context.subagent_context or tool is not DELEGATE
        )

    def switch(self, choice: AccessChoice) -> None:
        """Raises, and keeps the current access, if the new one cannot work."""
        self._check_folders(choice, self.access)
        self.set_access(modes.choose(choice, self.access, self._settings.values))

    def set_access(self, access: Access) -> None:
        self._check(access)
        self.access, self.project_config.hidden = access, access.hidden

    def log_changes(self) -> None:
        """Log the modes and the tools, where the session has others."""
        self._check(self.access)
        if self.access != self._journal.state.authority.access:
            self._journal.append(ev.AccessSet(access=self.access))
        self._added.clear()
        self._added |= self.external_tools.offered(self.access, self._journal.state.tools)
        if (tools := self.tool_specs) != self._journal.state.tools:
            self._journal.append(ev.ToolsChanged(tools=tools))

    def standing_notes(self) -> dict[str, str]:
        """What the model must know now, by topic. Each is appended when it changes."""
        state, notes = self._journal.state, {}
        standing_notes = state.conversation.standing_notes
        if state.workspace != state.first_workspace or "workspace" in standing_notes:
            notes["workspace"] = f"The working directory is now {shown_path(state.workspace)}"
        if (access := modes.for_the_model(self.gate.access)) or "access" in standing_notes:
            notes["access"] = access or modes.USUAL
        notes |= self.project_config.instructions.notes(state.conversation)
        if self.hooks and self.hooks.instructions:
            notes["session start"] = f"From a hook: {self.hooks.instructions}"
        return notes | self.external_tools.notes(self.access, standing_notes)

    def tell_model(self) -> None:
        """Append the standing notes that have changed."""
        standing_notes, mask = (
            self._journal.state.conversation.standing_notes,
            self._journal.secrets.mask,
        )
        for topic, text in self.standing_notes().items():
            if topic not in standing_notes or standing_notes[topic].text != mask(text):
                self._journal.append(ev.ContextAdded(topic=topic, text=text, standing=True))
        for text in self.project_config.warnings:
            if text not in self._warned:
                self._warned.add(text)
                self._journal.append(ev.Warned(text=text))

    def succeed(self, earlier: "ToolHost") -> None:
        """What the user has been told, they need not be told again."""
        self._warned = earlier._warned

    async def aclose(self) -> None:
        try:
            if self.hooks:
                await self.hooks.end()
            await self.jobs.aclose()
        finally:
            self.context.closing.close()
            self.checkpoints.close()
            journal = self._journal
            await self._sandbox.aclose(cut_off=journal.started and journal.state.is_writing)

    def _check_folders(self, choice: AccessChoice, earlier: Access | None) -> None:
        """One in the settings may be for another machine. One that was just typed is a mistake."""
        for name in choice.writable:
            if not (earlier and name in earlier.writable) and not self._sandbox.exists(name):
                raise UsageError(f"cannot make {name} writable: it does not exist. Create it first")

    def _check(self, access: Access) -> None:
        for host in access.allow_hosts:
            parse_host(host)
        if access.writable:
            self._sandbox.writable_paths(access)
        access = modes.in_force(access, self._always_hidden)
        if access.hidden and access.sandbox == "danger-full-access":
            raise UsageError(
                f"without a sandbox, {some_paths(access.hidden)} cannot be hidden from commands",
                "Use ",
                Command("--sandbox", "workspace-write"),
                ", and allow the network and other folders as needed",
            )
