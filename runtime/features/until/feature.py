"""Runs the user's check when the model answers, and sends the model back to work if it fails."""

from collections.abc import Mapping

import anyio
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError, StorageError
from refold.events.state import Budget
from refold.runtime.loop.decide import Effect, Record
from refold.runtime.project.instruction_reader import as_note
from refold.runtime.session.feature import Feature
from refold.runtime.session.session import Session
from refold.runtime.tools.jobs import Job
from refold.sandbox.recording.command import RecordedCommand

LIMIT_S = 1800
MAX_CHECKS = 20  # For one prompt, if no limit on steps or cost is set.
MAX_IDLE_ANSWERS = 2  # In a row, with no file changed since the failed check before.
_SHOWN_CHARS = 8000


class UntilFeature(Feature):
    """The check is logged as a hook, so undo, recovery and the audit cover what it does."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._failures = self._idle_answers = self._changes = 0

    def notes(self) -> Mapping[str, str]:
        state = self._session.state
        if command := state.authority.until:
            return {
                "until": "When you give your answer, refold runs this check of the user's. The "
                "work is done only when it passes. Fix the cause, and leave the check itself as "
                f"it is.\n{as_note(command)}"
            }
        is_known = "until" in state.conversation.standing_notes
        return {"until": "The user's check no longer runs after your answers."} if is_known else {}

    def before_work(self) -> None:
        self._failures = self._idle_answers = 0

    async def before_effect(self, effect: Effect) -> None:
        session, state = self._session, self._session.state
        command, turn = state.authority.until, state.conversation.turn
        is_end = isinstance(effect, Record) and effect.event == ev.TurnEnded(reason="done")
        if not (command and is_end and turn and turn.answer) or session.access.permission == "plan":
            return
        is_idle = self._failures and len(state.files.applied) == self._changes
        self._idle_answers = self._idle_answers + 1 if is_idle else 0
        try:
            failure = await self._check(command)
        except StorageError:
            raise
        except RefoldError as error:
            session.journal.append(ev.TurnInterrupted(why=f"the check could not run: {error}"))
            return
        self._failures, self._changes = self._failures + 1, len(session.state.files.applied)
        if not failure:
            if session.state.authority.until == command:
                session.until("")
        elif why := self._why_give_up():
            session.journal.append(ev.TurnInterrupted(why=f"`{command}` still fails, and {why}"))
        else:
            text = f"The user's check failed, so you are not done.\n$ {command}\n{failure}"
            note = ev.ContextAdded(topic="check", text=as_note(text), wants_reply=True)
            session.journal.append(note)

    def _why_give_up(self) -> str:
        if self._idle_answers >= MAX_IDLE_ANSWERS:
            return f"the model has answered {MAX_IDLE_ANSWERS} more times without changing a file"
        if self._failures >= MAX_CHECKS and self._session.state.budget == Budget():
            return f"it has run {MAX_CHECKS} times. With a limit on steps or cost, it goes further"
        return ""

    async def _check(self, command: str) -> str:
        """Run the check in the sandbox. Return how it failed, or "" if it passed."""
        context, journal = self._session.context, self._session.journal
        access, checkpoints = context.gate.access, context.checkpoints
        prepared = await context.sandbox.prepare(command, access)
        async with checkpoints.locked():
            await checkpoints.before()
            started = ev.HookStarted(hook=ev.UNTIL, command=command, source="--until")
            started = journal.append(replace(started, confinement=prepared.confinement))
            journal.sync()
            recorded = RecordedCommand(started.seq, may_lose=access.permission == "full")
            job = Job(journal, command, context.workspace, access, prepared.confinement, recorded)
            finished = ev.HookFinished(outcome="interrupted")
            try:
                await job.start(prepared, stdin=False, tty=False, timeout_s=None)
                with anyio.move_on_after(LIMIT_S):
                    await job.wait()
                finished = _result(command, job)
            finally:
                await job.stop()
                checkpoints.after_command(started.as_call)
                journal.append(replace(finished, trace=recorded.take_trace(journal.masker.mask)))
        if finished.outcome == "ok":
            return ""
        code = finished.exit_code
        ending = f"It was stopped after {LIMIT_S} s." if code is None else f"Exit code: {code}"
        return "\n".join([ending, *job.new_notes(), finished.output]).strip()


def _result(command: str, job: Job) -> ev.HookFinished:
    code = job.exit.code if job.exit and job.process and not job.process.stopped else None
    ending = "passed" if code == 0 else "timed out" if code is None else f"failed (exit {code})"
    return ev.HookFinished(
        outcome="ok" if code == 0 else "failed",
        exit_code=code,
        message=f"The check {ending}: {command}",
        output=job.output.recent(_SHOWN_CHARS),
    )
