"""What the model is told of the user and the project, and keeps through a compaction."""

from refold.events.state import Conversation
from refold.events.types import ContextAdded
from refold.runtime.project import instruction_files, skills
from refold.runtime.project.check_commands import likely_checks
from refold.runtime.project.instruction_reader import InstructionReader


class Instructions:
    def __init__(self, reader: InstructionReader) -> None:
        self.reader = reader
        self._skills: dict[str, skills.Skill] | None = None
        self._checks: str | None = None
        self._is_read = False

    @property
    def skills(self) -> dict[str, skills.Skill]:
        if self._skills is None:
            self._skills = skills.find(self.reader)
        return self._skills

    def reload(self) -> None:
        """Between turns. Instruction files are few, so they are read anew at every step."""
        self._skills = self._checks = None

    def notes(self, conversation: Conversation) -> dict[str, str]:
        if self._checks is None:
            self._checks = "; ".join(likely_checks(self.reader.project.workspace))
        notes = {}
        if self._checks:
            notes["checks"] = f"The project's likely checks: {self._checks}"
        if (
            listed := skills.listing(self.skills, self.reader)
        ) or "skills" in conversation.standing_notes:
            notes["skills"] = listed or "There are no skills any more."
        return notes | instruction_files.notes(self.reader, conversation)

    def invocation(self, prompt: str) -> ContextAdded | None:
        if not (found := skills.invoked(prompt, self.skills)):
            return None
        text = skills.expansion(*found, self.reader)
        return ContextAdded(topic="skill in use", text=text, standing=True)

    def read_all(self) -> InstructionReader:
        """Read all that a first prompt would, so that its problems are known."""
        if not self._is_read:
            self.notes(Conversation())
            self._is_read = True
        return self.reader
