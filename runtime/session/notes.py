"""Logs the notes that keep the model up to date, and the warnings about instruction files."""

from refold.events import types as ev
from refold.events.files import shown_path
from refold.events.log.journal import Journal
from refold.runtime.loop import repetition
from refold.runtime.loop.decide import delivery
from refold.runtime.permissions import modes
from refold.runtime.permissions.gate import Gate
from refold.runtime.project.instructions import Instructions
from refold.runtime.project.project import Project
from refold.runtime.project.skipped import not_told_yet
from refold.runtime.session.feature import Features

_IN_WORKTREE = (
    "The working directory is a copy of the user's project, and the user merges its files back. "
    "Installed packages are read-only links: you can add one, but not upgrade one in place."
)
_LEFT_WORKTREE = "The working directory is no longer a copy of the user's project."


class Notes:
    """Logs each note when it changes. `warned` has the warnings already given, and is added to."""

    def __init__(
        self,
        journal: Journal,
        project: Project,
        gate: Gate,
        instructions: Instructions,
        features: Features,
        warned: set[str],
    ) -> None:
        self._journal, self._project, self._gate = journal, project, gate
        self._instructions, self._features, self._warned = instructions, features, warned

    def after_step(self) -> None:
        """Remind a model that repeats itself, and log the notes that have changed."""
        loop = repetition.current_loop(self._journal.state.conversation)
        if loop and loop.times in repetition.REMIND_AT and not loop.is_stuck:
            self._journal.append(ev.ContextAdded(topic="loop", text=loop.reminder))
        self._log_changes()

    def _log_changes(self) -> None:
        """Log the standing notes that have changed, and any new warnings."""
        state, notes = self._journal.state, {}
        logged = state.conversation.standing_notes
        if state.workspace != state.first_workspace or "workspace" in logged:
            notes["workspace"] = f"The working directory is now {shown_path(state.workspace)}"
        if self._project.is_worktree or "worktree" in logged:
            notes["worktree"] = _IN_WORKTREE if self._project.is_worktree else _LEFT_WORKTREE
        if (access := modes.for_the_model(self._gate.access)) or "access" in logged:
            notes["access"] = access or modes.USUAL
        notes |= self._instructions.notes(state.conversation)
        for feature in self._features.active:
            notes |= feature.notes()
        for topic, text in notes.items():
            old = logged[topic].text if topic in logged else None
            if old != text and old != self._journal.masker.mask(text):
                self._journal.append(ev.ContextAdded(topic=topic, text=text, standing=True))
        for text in self._instructions.warnings:
            if text not in self._warned:
                self._warned.add(text)
                if not_told_yet(self._project.home, [text]):
                    self._journal.append(ev.Warned(text=text))

    def before_message(self, message: ev.UserMessage) -> None:
        """Log everything that the model must see before `message`."""
        conversation = self._journal.state.conversation
        self._log_changes()
        for note in dict.fromkeys(conversation.pending_notes):
            self._journal.append(ev.ContextAdded(topic="files", text=note))
        if not message.queued:  # The user wrote what is still queued before this message.
            for waiting in conversation.steering:
                self._journal.append(delivery(waiting))
