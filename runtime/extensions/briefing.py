"""What the model is told of the user and the project, and keeps through a compaction."""

from refold.events.state import Conversation
from refold.events.types import ContextAdded
from refold.runtime.extensions import instructions, skills
from refold.runtime.extensions.checks import likely_checks
from refold.runtime.extensions.library import Library


class Briefing:
    def __init__(self, library: Library) -> None:
        self.library = library
        self._skills: dict[str, skills.Skill] | None = None
        self._checks: str | None = None
        self._is_surveyed = False

    @property
    def skills(self) -> dict[str, skills.Skill]:
        if self._skills is None:
            self._skills = skills.find(self.library)
        return self._skills

    def look_again(self) -> None:
        """Between turns. Instruction files are few, so they are read anew at every step."""
        self._skills = self._checks = None

    def notes(self, talk: Conversation) -> dict[str, str]:
        if self._checks is None:
            self._checks = "; ".join(likely_checks(self.library.project.workspace))
        notes = {}
        if self._checks:
            notes["checks"] = f"The project's likely checks: {self._checks}"
        if (listed := skills.listing(self.skills, self.library)) or "skills" in talk.told:
            notes["skills"] = listed or "There are no skills any more."
        return notes | instructions.notes(self.library, talk)

    def invocation(self, prompt: str) -> ContextAdded | None:
        if not (found := skills.invoked(prompt, self.skills)):
            return None
        text = skills.expansion(*found, self.library)
        return ContextAdded(topic="skill in use", text=text, standing=True)

    def survey(self) -> Library:
        """Read all that a first prompt would, so that its problems are known."""
        if not self._is_surveyed:
            self.notes(Conversation())
            self._is_surveyed = True
        return self.library
