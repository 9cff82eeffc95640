"""`Project`: everything that is configured for work in one folder, as one immutable value."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple, replace

from refold.events.errors import Command, UsageError
from refold.events.files import encode_path, some_paths
from refold.events.store.home import Home
from refold.runtime.config.restrictions import Restrictions
from refold.runtime.config.settings import Rules, Settings, load
from refold.runtime.permissions.judge import Judge
from refold.runtime.permissions.questions import Question
from refold.runtime.project import settings_layers
from refold.runtime.project.keys import Keys
from refold.runtime.project.settings_layers import Layers
from refold.runtime.project.skipped import not_told_yet
from refold.runtime.project.trust import Trust
from refold.sandbox.exec import Sandbox
from refold.sandbox.exec.network.hosts import OnConnection
from refold.sandbox.exec.paths import Paths
from refold.sandbox.exec.policy import HiddenPaths
from refold.sandbox.exec.sandbox import GetRecorder


class Project(Struct, frozen=True, dict=True):
    """A workspace with its settings, trust and keys. Create one with `Project.load`."""

    home: Home
    workspace: Path  # Where the work is done: `root`, or a copy of it.
    environment: Mapping[str, str]
    trust: Trust
    layers: Layers
    always_hidden: tuple[str, ...]  # The names that the settings hide from the model.
    isolation: HiddenPaths = HiddenPaths()  # What an eval run must not read.
    error: UsageError | None = None  # A deferred error in the settings. See `check`.
    # Only for a worktree: the names that were hidden when it was made, besides the settings'.
    worktree_hidden: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        return f"Project({self.workspace!r})"  # The environment holds keys.

    @classmethod
    def load(
        cls,
        home: Home,
        workspace: Path,
        environment: Mapping[str, str],
        *,
        trust: bool = False,
        defer_errors: bool = False,
    ) -> Self:
        """Read the user's and the project's settings. `trust` trusts the project for this process.

        With `defer_errors`, an error in the project's settings is only raised by `check`. The agent
        may have caused it, and its session must still open so that it can be rolled back.
        """
        found, error = Trust.read(workspace, home, environment, complete=trust), None
        try:
            layers = settings_layers.load(found, environment)
            hidden = Judge(layers.settings, workspace).hidden  # This raises for a malformed rule.
        except UsageError as deferred:
            if not defer_errors:
                raise
            layers, error = Layers(load(home.folder, environment)), deferred
            hidden = Judge(layers.settings, workspace).hidden
        return cls(home, workspace, environment, found, layers, hidden, error=error)

    @property
    def root(self) -> Path:
        """The user's own folder, which supplies the settings, instructions and `.env` keys."""
        return self.trust.workspace

    @property
    def is_worktree(self) -> bool:
        return self.worktree_hidden is not None

    @property
    def settings(self) -> Settings:
        return self.layers.settings

    @cached_property
    def keys(self) -> Keys:
        added, removed = self.layers.variables, self.layers.restrictions.variables
        return Keys(self.environment, self.root, self.home, self.settings, added, removed)

    def for_copy(
        self,
        folder: Path,
        environment: Mapping[str, str] | None = None,
        *,
        hidden: Iterable[str] = (),
        isolation: HiddenPaths | None = None,
    ) -> Self:
        """Return this project for work in a copy of its workspace.

        Whatever is hidden or denied in the workspace is hidden or denied in both places, and hooks
        act on the copy. `hidden` has the names that a session hides in addition to the settings.
        """
        layers = self.layers if folder == self.workspace else self._layers_for(folder, hidden)
        return replace(
            self,
            workspace=folder,
            environment=self.environment if environment is None else environment,
            layers=layers,
            always_hidden=Judge(layers.settings, self.root).hidden,
            isolation=isolation or self.isolation,
            worktree_hidden=None,
        )

    def for_worktree(
        self, folder: Path, environment: Mapping[str, str], hidden: tuple[str, ...]
    ) -> Self:
        """Like `for_copy`, for a copy in which the user works, and can be asked for trust."""
        return replace(self.for_copy(folder, environment, hidden=hidden), worktree_hidden=hidden)

    def sandbox(
        self,
        name: str,
        *,
        original: Path | None = None,
        on_connection: OnConnection | None = None,
        recorder: GetRecorder = lambda: None,
    ) -> Sandbox:
        """Create a sandbox for the workspace. It also hides the keys in `original`'s `.env`."""
        values = self.settings.values
        return Sandbox(
            self.workspace,
            self.home.folder,
            name,
            self.keys.command_environment,
            values.sandbox_backend,
            image=values.sandbox_image,
            secrets=self.keys.secrets,
            unwritable=self.layers.restrictions.read_only,
            original=original or self.root,
            hidden_paths=self.isolation,
            on_connection=on_connection,
            recorder=recorder,
        )

    def hidden_paths(self, also: Iterable[str] = (), *, outside: bool = True) -> list[Path]:
        """Return the real paths that the settings hide, and those of the names in `also`."""
        paths = Paths(self.workspace, self.home.folder, self.environment)
        return sorted(paths.named((*self.always_hidden, *also), outside=outside))

    def hidden_in_workspace(self, also: Iterable[str] = ()) -> tuple[str, ...]:
        """Return the hidden paths that are inside the workspace, in the log's encoding."""
        found = self.hidden_paths(also, outside=False)
        inside = (path for path in found if path.is_relative_to(self.workspace))
        return tuple(encode_path(path.relative_to(self.workspace)) for path in inside)

    def new_warnings(self) -> list[str]:
        """Return the warnings about the settings. What is only unused is named once."""
        return not_told_yet(self.home, self.settings.warnings)

    def check(self) -> None:
        """Raise the error that `load` deferred, if there is one."""
        if self.error:
            fix = "Correct it or run ", Command("undo"), ", then open the session again"
            raise UsageError(str(self.error), *fix)

    def trust_question(self, outside: Sequence[str], *, again: bool = False) -> Question | None:
        """Return the question that asks the user to trust the project, if one is needed.

        It shows exactly the file contents that the answer applies to. `outside` has the files
        outside the project that its instructions import. After a refusal, only `again` asks.
        """
        trust, withheld = self.trust, self.layers.withheld
        is_temporary = self.workspace != self.root and not self.is_worktree
        if is_temporary or (not withheld and all(map(trust.may_import, outside))):
            return None
        if trust.was_refused(outside) and not again:
            return None
        texts = {n: f.content.decode("utf-8-sig", errors="replace") for n, f in trust.files.items()}
        texts = dict.fromkeys(sorted(withheld), "(deleted)") | texts
        titles = {name: f"{name}, a link to {real}" for name, real in trust.links.items()}
        shown = [f"==> {titles.get(n, n)} <==\n{text.strip()}" for n, text in texts.items()]
        if outside:
            shown.append(
                f"Its instructions or skills bring in: {some_paths(outside, len(outside))}"
            )
        why = "this folder's settings can start programs, widen permissions and change addresses"
        if not withheld:
            why = "this project wants the model to read files outside it"
        elif trust.files_last_trusted:
            why = f"{some_paths(withheld)} changed since you trusted this folder"
        elif trust.files_replaced:
            why = f"the agent has changed these settings, and {why}"
        return Question(call_id="", kind="trust", subject="\n\n".join(shown), why=why)

    def note_agents_changes(self, paths: Iterable[str]) -> None:
        """Keep today's restrictions for later sessions, if these paths include their files."""
        if self.workspace == self.root and not self.error:
            self.trust.note_changes(paths)

    def grant_trust(self, outside: Sequence[str]) -> Self:
        """Record that the user trusts the project, and return it with all its settings applied."""
        trust = self.trust.grant(outside)
        layers = settings_layers.load(trust, self.environment)
        hidden = Judge(layers.settings, self.root).hidden
        trusted = replace(
            self, workspace=self.root, trust=trust, layers=layers, always_hidden=hidden
        )
        if self.worktree_hidden is None:
            return trusted
        return trusted.for_worktree(self.workspace, self.environment, self.worktree_hidden)

    def _layers_for(self, copy: Path, hidden: Iterable[str]) -> Layers:
        from refold.sandbox.copies.path_mapper import PathMapper

        paths, values = PathMapper(self.workspace, copy), self.settings.values
        moved = paths.to_copy_if_present
        hooks = tuple(
            replace(
                hook,
                command=moved(hook.command),
                args=hook.args and tuple(map(moved, hook.args)),
                condition=moved(hook.condition),
            )
            for hook in self.layers.hooks
        )
        rules = (
            tuple(dict.fromkeys((*texts, *map(paths.rule_to_copy, texts))))
            for texts in astuple(values.rules)
        )
        names = (*values.hidden, *map(str, self.hidden_paths(hidden)))
        values = replace(values, rules=Rules(*rules), hidden=names)
        settings = replace(self.settings, values=values)
        restrictions = self.layers.restrictions
        restrictions += Restrictions(read_only=tuple(map(paths.to_copy, restrictions.read_only)))
        return replace(self.layers, settings=settings, hooks=hooks, restrictions=restrictions)
