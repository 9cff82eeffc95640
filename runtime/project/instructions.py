"""What the model is told about the user and the project: instruction files, skills and checks."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from refold.events.access import Access
from refold.events.files import some_paths
from refold.events.state import Conversation
from refold.events.types import ContextAdded
from refold.runtime.project import instruction_files, skills
from refold.runtime.project.check_commands import likely_checks
from refold.runtime.project.instruction_reader import InstructionReader
from refold.runtime.project.project import Project
from refold.sandbox.exec.paths import Paths


class Instructions:
    """Reads a project's instructions. `hidden` returns the names that the session hides now."""

    def __init__(self, project: Project, hidden: Callable[[], tuple[str, ...]] = tuple) -> None:
        paths = Paths(project.root, project.home.folder, project.environment)

        @cache
        def prefixes(access: Access) -> tuple[str, ...]:
            return tuple(str(path).casefold() for path in paths.hidden(access))

        def is_hidden(real: Path) -> bool:
            access = Access(hidden=project.always_hidden + hidden())
            # The prefix test comes first because the exact test is slow for a hundred skills.
            may_be_hidden = str(real).casefold().startswith(prefixes(access))
            return may_be_hidden and paths.is_hidden(real, access)

        self._project, self._reader = project, InstructionReader(project.trust, is_hidden)
        self._skills: dict[str, skills.Skill] | None = None
        self._checks: str | None = None
        self._is_read = False

    @property
    def skills(self) -> dict[str, skills.Skill]:
        if self._skills is None:
            self._skills = skills.find(self._reader)
        return self._skills

    @property
    def outside_files(self) -> list[str]:
        """The files outside the project that its instructions and skills import."""
        return list(self._read_all().outside)

    @property
    def warnings(self) -> list[str]:
        """What is skipped in the settings and the instructions, and why."""
        warnings = [*self._project.settings.warnings, *self._read_all().problems]
        if withheld := self._project.layers.withheld:
            warnings.append(
                f"this folder is not trusted, so of {some_paths(withheld)} only what restricts "
                "applies. To review and trust it, run `refold trust`, or /trust in the terminal"
            )
        return warnings

    def reload(self) -> None:
        """Forget the cached skills and checks. Instruction files are read again at every step."""
        self._skills = self._checks = None

    def notes(self, conversation: Conversation) -> dict[str, str]:
        """Return the standing notes for the model, by topic."""
        if self._checks is None:
            self._checks = "; ".join(likely_checks(self._project.root))
        notes = {}
        if self._checks:
            notes["checks"] = f"The project's likely checks: {self._checks}"
        listing = skills.listing(self.skills, self._reader)
        if listing or "skills" in conversation.standing_notes:
            notes["skills"] = listing or "There are no skills any more."
        return notes | instruction_files.notes(self._reader, conversation)

    def invocation(self, prompt: str) -> ContextAdded | None:
        """Return the note with the skill that a prompt invokes, if it invokes one."""
        if not (found := skills.invoked(prompt, self.skills)):
            return None
        text = skills.expansion(*found, self._reader)
        return ContextAdded(topic="skill in use", text=text, standing=True)

    def _read_all(self) -> InstructionReader:
        """Read everything that a first prompt would read, so that its problems are known."""
        if not self._is_read:
            self.notes(Conversation())
            self._is_read = True
        return self._reader
