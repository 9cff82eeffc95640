"""All that the user and the project have set up for one folder."""

from collections.abc import Mapping
from copy import copy
from functools import cache
from pathlib import Path

from msgspec.structs import astuple, replace

from refold.events.access import Access
from refold.events.errors import Command, UsageError
from refold.events.files import encode_path, some_paths
from refold.events.store.home import Home
from refold.runtime.config.settings import Rules, Settings, load
from refold.runtime.permissions.judge import Judge
from refold.runtime.permissions.questions import Question
from refold.runtime.project import settings_layers
from refold.runtime.project.instruction_reader import InstructionReader
from refold.runtime.project.instructions import Instructions
from refold.runtime.project.trust import Project
from refold.sandbox.exec.paths import Paths


class ProjectConfig:
    """Nothing is started or logged here. With `trust`, the project is trusted for this process.

    With `defer_errors`, a fault in a project's settings waits for `check`: the agent may have
    caused it, and then the session must still open to be rolled back.
    """

    def __init__(
        self,
        home: Home,
        workspace: Path,
        environment: Mapping[str, str],
        *,
        trust: bool = False,
        defer_errors: bool = False,
    ) -> None:
        self.project, self._environment = Project(workspace, home, environment), environment
        self.workspace = workspace  # Where the work is done: the project, or a copy of it.
        if trust:
            self.project.trust_for_now()
        self._paths = Paths(workspace, home.folder, environment)
        self.hidden: tuple[str, ...] = ()  # By the session, on top of the settings.
        self._fault: UsageError | None = None
        try:
            self._use(settings_layers.load(self.project, environment))
        except UsageError as error:
            if not defer_errors:
                raise
            self._fault = error
            self._use(settings_layers.Layers(load(home.folder, environment)))

    def at(self, folder: Path) -> "ProjectConfig":
        """The same for work in a copy of the project, where nobody is asked for trust again.

        What is hidden or denied in the project is so in both places. Hooks act on the copy.
        """
        other, values = copy(self), self.settings.values
        other.workspace, hooks = folder, self.layers.hooks
        if folder != self.workspace:
            from refold.sandbox.copies.path_mapper import PathMapper

            paths = PathMapper(self.workspace, folder)
            moved = paths.to_copy_if_present
            hooks = [
                replace(
                    hook,
                    command=moved(hook.command),
                    args=hook.args and tuple(map(moved, hook.args)),
                    condition=moved(hook.condition),
                )
                for hook in hooks
            ]
            rules = (
                tuple(dict.fromkeys((*texts, *map(paths.rule_to_copy, texts))))
                for texts in astuple(values.rules)
            )
            hidden = (*values.hidden, *map(str, self.hidden_paths))
            values = replace(values, rules=Rules(*rules), hidden=hidden)
        settings = replace(self.settings, values=values)
        other._use(replace(self.layers, settings=settings, hooks=hooks))
        return other

    @property
    def hidden_paths(self) -> list[Path]:
        """Those that the user has named."""
        names = self.always_hidden + self.hidden
        paths = Paths(self.workspace, self.project.home.folder, self._environment)
        return sorted({path for name in names for path in paths.targets(name)})

    @property
    def hidden_inside(self) -> tuple[str, ...]:
        """Those in the workspace, as the log spells them."""
        inside = (path for path in self.hidden_paths if path.is_relative_to(self.workspace))
        return tuple(encode_path(path.relative_to(self.workspace)) for path in inside)

    def check(self) -> None:
        """Raises unless the model may be set to work."""
        if self._fault:
            raise UsageError(
                str(self._fault),
                "Correct it or run ",
                Command("undo"),
                ", then open the session again",
            )

    @property
    def settings(self) -> Settings:
        return self.layers.settings

    @property
    def warnings(self) -> list[str]:
        """Whatever is skipped, and why."""
        warnings = [*self.settings.warnings, *self.instructions.read_all().problems]
        if withheld := self.layers.withheld:
            warnings.append(
                f"this folder is not trusted, so of {some_paths(withheld)} only what restricts "
                "applies. To review and trust it, run `refold trust`, or /trust in the terminal"
            )
        return warnings

    def question(self, *, again: bool = False) -> Question | None:
        """None if nothing waits for trust, or the user has refused it and is not asked `again`.

        It shows the very bytes that the answer is bound to.
        """
        project, withheld, outside = self.project, self.layers.withheld, self._outside
        if not withheld and all(map(project.may_bring_in, outside)):
            return None
        if self.workspace != project.workspace:
            return None
        if project.was_refused(outside) and not again:
            return None
        texts = {
            n: f.content.decode("utf-8-sig", errors="replace") for n, f in project.files.items()
        }
        texts = dict.fromkeys(sorted(withheld), "(deleted)") | texts
        titles = {name: f"{name}, a link to {real}" for name, real in project.links.items()}
        shown = [f"==> {titles.get(n, n)} <==\n{text.strip()}" for n, text in texts.items()]
        if outside:
            shown.append(
                f"Its instructions or skills bring in: {some_paths(outside, len(outside))}"
            )
        why = "this folder's settings can start programs, widen permissions and change addresses"
        if not withheld:
            why = "this project wants the model to read files outside it"
        elif project.files_last_trusted:
            why = f"{some_paths(withheld)} changed since you trusted this folder"
        return Question(call_id="", kind="trust", subject="\n\n".join(shown), why=why)

    def answer(self, *, trusted: bool) -> None:
        """It is remembered until the project's settings change."""
        if trusted:
            self.project.trust(self._outside)
            self._use(settings_layers.load(self.project, self._environment))
        else:
            self.project.refuse(self._outside)

    @property
    def _outside(self) -> list[str]:
        return list(self.instructions.read_all().outside)

    def _use(self, loaded: settings_layers.Layers) -> None:
        self.layers = loaded
        # By the settings. A malformed rule stops here.
        self.always_hidden = always = Judge(self.settings, self.project.workspace).hidden

        @cache
        def starts(access: Access) -> tuple[str, ...]:
            return tuple(str(path).casefold() for path in self._paths.hidden(access))

        def is_hidden(real: Path) -> bool:
            access = Access(hidden=always + self.hidden)
            # The exact test is too slow to make for each of a hundred skills.
            may_be = str(real).casefold().startswith(starts(access))
            return may_be and self._paths.is_hidden(real, access)

        self.instructions = Instructions(InstructionReader(self.project, is_hidden))
