"""The interface between a session and its optional features."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, ClassVar, cast

from msgspec import Struct

from refold.events.secrets.masking import Secrets
from refold.events.store.home import Home
from refold.events.types import Event
from refold.events.values import ToolCall
from refold.runtime.loop.decide import Effect
from refold.runtime.permissions.questions import Question
from refold.runtime.tools import builtin_tools
from refold.runtime.tools.tool import Tool


class Feature:
    """An optional part of a session. A subclass overrides only the methods that it needs."""

    TOOLS: ClassVar[tuple[Tool, ...]] = ()  # Interfaces read these to describe logged calls.

    def tools(self) -> Iterable[Tool]:
        """Return the tools to offer. Override this to give `TOOLS` a `run` that has state."""
        return self.TOOLS

    def external_tools(self) -> Iterable[Tool]:
        """Return tools that run outside the sandbox. Plan mode hides those that may write."""
        return ()

    def offers(self, tool: Tool) -> bool:
        """Return False to keep a tool of the core or of another feature from the model."""
        return True

    def notes(self) -> Mapping[str, str]:
        """Return what the model must know now, by topic. A note is logged when it changes."""
        return {}

    def before_work(self) -> None:
        """Prepare for a prompt or a compaction."""

    async def before_prompt(self, prompt: str) -> bool:
        """Inspect a user's prompt. Raise to refuse it, or return False if the user gave up."""
        return True

    def prompt_events(self, prompt: str) -> Iterable[Event]:
        """Return events to log directly after a user's prompt."""
        return ()

    async def before_compaction(self, focus: str) -> None:
        """Inspect a compaction that the user asked for. Raise to refuse it."""

    async def before_effect(self, effect: Effect) -> None:
        """Run before each step of a turn. Events logged here may change what the step is."""

    async def before_question(self, question: Question) -> None:
        """Run before the user is asked for an approval."""

    def watches(self, call: ToolCall, tool: Tool) -> bool:
        """Return True if `before_tool` or `after_tool` must see a call, which then runs alone."""
        return False

    async def before_tool(self, call: ToolCall, tool: Tool) -> ToolCall:
        """Return the call to run, which may be a changed one. Raise to refuse it."""
        return call

    async def after_tool(self, call: ToolCall, tool: Tool) -> None:
        """Run after a call's result has been logged."""

    async def aclose(self) -> None:
        """Release resources. The session's log and sandbox are still open."""

    # The methods below maintain what a feature stores in the home folder. They need no session.

    @staticmethod
    def owns(home: Home, path: Path) -> bool:
        """Return whether `purge` removes secrets from this file."""
        return False

    @staticmethod
    def purge(home: Home, secrets: Secrets, files: Sequence[Path]) -> None:
        """Remove secrets from the stored data. `files` are the owned files known to have one."""

    @staticmethod
    def collect_garbage(home: Home, *, dry_run: bool) -> int:
        """Delete the stored data that is no longer needed, and return its size in bytes."""
        return 0


class Plugin(Struct, frozen=True):
    """Says where a feature is and when a session needs it. It is imported on first use."""

    name: str
    target: str  # "module:Class". The class is called with the session and `options`.
    when: Callable[[Any], object] = lambda session: True
    options: Mapping[str, Any] = {}
    commands: tuple[str, ...] = ()  # It handles prompts of the form "/COMMAND TASK".

    def load(self) -> type[Feature]:
        module, _, name = self.target.partition(":")
        return cast(type[Feature], getattr(importlib.import_module(module), name))


class Features:
    """The features of one session. `active` has those that it needs now, in the order given."""

    def __init__(self, session: object, entries: Sequence[Plugin | Feature]) -> None:
        self._session, self._entries = session, entries
        self.plugins = [entry for entry in entries if isinstance(entry, Plugin)]
        self._loaded: dict[str, Feature] = {}
        self.active: list[Feature] = []

    def __getitem__(self, name: str) -> Any:
        """Return a plugin's feature, and load it if necessary, even if it is not active."""
        if name not in self._loaded:
            plugin = {plugin.name: plugin for plugin in self.plugins}[name]
            create: Callable[..., Feature] = plugin.load()
            self._loaded[name] = create(self._session, **plugin.options)
        return self._loaded[name]

    def refresh(self) -> None:
        """Decide again which features are active."""
        self.active = [
            entry if isinstance(entry, Feature) else self[entry.name]
            for entry in self._entries
            if isinstance(entry, Feature) or entry.when(self._session)
        ]

    def watches(self, call: ToolCall, tool: Tool) -> bool:
        return any(feature.watches(call, tool) for feature in self.active)

    async def before_tool(self, call: ToolCall, tool: Tool) -> ToolCall:
        for feature in self.active:
            call = await feature.before_tool(call, tool)
        return call

    async def after_tool(self, call: ToolCall, tool: Tool) -> None:
        for feature in self.active:
            await feature.after_tool(call, tool)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for feature in reversed(self._loaded.values()):
                stack.push_async_callback(feature.aclose)


def find_tool(name: str, plugins: Iterable[Plugin]) -> Tool | None:
    """Return refold's own tool with this name, whether or not a session offers it."""
    core = builtin_tools("minimal").get(name) or builtin_tools("safe", vision=True).get(name)
    of_features = (tool for plugin in plugins for tool in plugin.load().TOOLS)
    return core or next((tool for tool in of_features if tool.name == name), None)


def command_in(prompt: str, plugins: Iterable[Plugin]) -> str | None:
    """Return the feature's command that a prompt begins with, such as "plan" for "/plan TASK"."""
    first = prompt.split(maxsplit=1)[:1]
    return next((name for p in plugins for name in p.commands if first == [f"/{name}"]), None)
