"""The state that the terminal's commands share: the open session and the work in progress."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio

from refold.cli.present import formatting
from refold.cli.present.advice import why_it_stopped
from refold.cli.present.fixes import error_text
from refold.cli.terminal import external_programs
from refold.cli.terminal.approvals import approve
from refold.cli.terminal.screen import LaunchOptions, Menu, Option, Screen, View
from refold.cli.terminal.transcript import Transcript
from refold.events import types as ev
from refold.events.errors import RefoldError, StorageError, UsageError
from refold.events.state import State
from refold.runtime import AccessChoice, Answer, ModelChoice, Session
from refold.runtime.project.skills import invoked
from refold.runtime.session.feature import command_in

_LONG_TURN_S = 10


class TerminalApp:
    """Holds one session at a time, and runs its turns in the background."""

    session: Session

    def __init__(
        self, screen: Screen, launch: LaunchOptions, make_view: Callable[["TerminalApp"], View]
    ) -> None:
        self.screen, self.launch = screen, launch
        self.transcript = Transcript(screen)
        screen.on_resize = self.transcript.scrollback.redraw
        self.lifetime = anyio.CancelScope()  # Cancelling it exits the terminal.
        self.exit_code = 0
        self.working_since: float | None = None
        self.is_open = False
        self.is_blank = False  # The session is new, and the user has put nothing in it.
        self.write_failed = False
        self.files_may_have_changed = True  # Completion resets this when it lists the files.
        self.trusted_folder: Path | None = None  # --trust applies only to this folder.
        self._job: asyncio.Task[None] | None = None
        self._waiting: anyio.CancelScope | None = None
        self._failure: ev.ModelFailed | None = None
        self._accepted = 0  # The number of the user's inputs that have been logged.
        self._is_suspended = False
        screen.view = make_view(self)

    @property
    def workspace(self) -> Path:
        return self.session.workspace if self.is_open else self.launch.workspace

    @property
    def is_trusted(self) -> bool:
        return self.session.project.root == self.trusted_folder

    def existing_workspace(self) -> Path:
        if not self.workspace.is_dir():
            raise UsageError(f"the folder {self.workspace} is gone")
        return self.workspace

    def exit(self) -> None:
        self.lifetime.cancel()

    def new_session(
        self,
        resume: str | None,
        choice: ModelChoice,
        access: AccessChoice,
        trust: bool,
        worktree: bool = False,
    ) -> Session:
        return Session(
            self.workspace,
            resume=resume,
            worktree=worktree,
            choice=choice,
            access=access,
            approver=lambda question: approve(self.screen, self.transcript, question),
            trust=trust,
            listeners=[self._listen],
            on_wait=self.transcript.waiting,
        )

    def use(self, session: Session, *, is_blank: bool) -> None:
        self.is_blank = is_blank
        self.write_failed = False
        self.session = session
        self.transcript.use(session)
        self.screen.use_vi_keys(session.settings.values.vi_keys)
        self.is_open = True
        self.files_may_have_changed = True

    async def close_session(self) -> None:
        """Stop the turn, and close the session."""
        while self._job:
            self.session.interrupt()
            await asyncio.wait([self._job], timeout=0.1)
        try:
            await self.session.__aexit__()
        finally:
            self.is_open = False

    async def reopen_after(self, *arguments: str) -> bool:
        """Run a subcommand that changes keys or trust. If it succeeds, reopen and return True."""
        if not await self.confirm_close() or await self.run_subcommand(*arguments) != 0:
            return False
        await self.reopen()
        return True

    async def confirm_close(self) -> bool:
        if not (jobs := self.session.jobs):
            return True
        title = f"That stops {formatting.counted(len(jobs), 'background job')}"
        return await self.screen.choose(Menu(title, [Option("Go ahead"), Option("Stay")])) == 0

    def send(self, text: str, *, follow_up: bool = False) -> None:
        """Start a turn, or add to the one that is running."""
        if self._job:
            self.session.queue(text, follow_up=follow_up or self.needs_own_turn(text))
        else:
            self.start(lambda: self.session.run(text), unsent=text)

    def start(self, work: Callable[[], Awaitable[Answer | None]], *, unsent: str = "") -> None:
        """Run `work` in the background. If it logs no input, return `unsent` to the draft."""
        self.check_idle()
        self.working_since = time.monotonic()
        self.transcript.activity = "Starting"
        self._job = asyncio.create_task(self._run_turns(work, unsent))

    def check_idle(self, what: str = "that") -> None:
        if self._job:
            raise UsageError(f"{what} has to wait for the end of the turn. Esc stops it")

    def stop(self) -> None:
        if self._waiting:
            self._waiting.cancel()
        elif self._job:
            self.session.interrupt()

    @contextmanager
    def waiting(self, activity: str) -> Iterator[None]:
        """Show a status during slow work. Esc cancels the block, or a turn that is running."""
        if self._job:
            yield
            return
        self.working_since = time.monotonic()
        self.transcript.activity = activity
        if self.is_open or not self.screen.echoes:
            self.screen.refresh()
        try:
            with anyio.CancelScope() as self._waiting:
                yield
        finally:
            self.working_since = self._waiting = None

    async def run_subcommand(self, *arguments: str) -> int:
        """Run one of refold's own subcommands, and return its exit code."""
        # A worktree's settings and trust are its project's.
        workspace = (
            self.session.project.root
            if self.session.project.is_worktree
            else self.existing_workspace()
        )
        self.screen.print([""])
        self._is_suspended = True
        try:
            async with self.screen.suspended():
                return await external_programs.refold(workspace, arguments)
        finally:
            await anyio.lowlevel.cancel_shielded_checkpoint()  # Let its Ctrl-C reach us first.
            self._is_suspended = False

    def unqueue(self) -> None:
        """Move queued messages back to the draft."""
        if texts := self.session.withdraw():
            self.screen.offer("\n".join(texts))

    async def reopen(self) -> None:
        with suppress(StorageError):  # Unlogged work is recovered as it is after a crash.
            await self.close_session()
        session = self.new_session(self.session.id, ModelChoice(), AccessChoice(), self.is_trusted)
        self.use(session, is_blank=self.is_blank)
        self.unqueue()

    def needs_own_turn(self, text: str) -> bool:
        """Tell whether the text names a skill or asks for a plan. Both must start a turn."""
        skills = self.session.instructions.skills
        command = command_in(text, self.session.features.plugins)
        return text.startswith("/") and bool(command or invoked(text, skills))

    async def _run_turns(self, work: Callable[[], Awaitable[Answer | None]], unsent: str) -> None:
        session = self.session
        began = time.monotonic()
        accepted = self._accepted
        try:
            with self.reporting_errors():
                answer = await self._run_and_report(work())
                while session.state.conversation.queued and (not answer or answer.reason == "done"):
                    answer = await self._run_and_report(session.run_queued())
            with self.reporting_errors():
                self.unqueue()  # The turn that these were meant for has ended.
            if self._accepted == accepted and unsent:
                self.screen.offer(unsent)
        finally:
            self._job = self.working_since = None
            self.files_may_have_changed = True
            if time.monotonic() - began > _LONG_TURN_S:
                self.screen.ring()
            self.screen.refresh()

    async def _run_and_report(self, work: Awaitable[Answer | None]) -> Answer | None:
        began = self.working_since = time.monotonic()
        accepted = self._accepted
        if (answer := await work) is None:
            return None
        if answer.reason == "interrupted":
            # Suggest /undo only if a turn began. Otherwise it would undo the previous one.
            can_undo = self._accepted > accepted and not self.lifetime.cancel_called
            advice = " Say what to do instead, or /undo." if can_undo else ""
            self.transcript.note(f"Stopped.{advice}", "yellow")
        elif answer.reason != "done":
            why = why_it_stopped(answer, self._failure, self.session, "terminal")
            self.transcript.error(why)
        if (spent := answer.spent).steps:
            took = formatting.duration(time.monotonic() - began)
            self.transcript.note(
                f"{formatting.tokens(spent.usage)} · {formatting.cost(spent)} · {took}"
            )
        return answer

    def _listen(self, event: ev.Event, line: bytes, state: State) -> None:
        if isinstance(event, ev.ModelFailed):
            self._failure = event
        elif isinstance(
            event, ev.UserMessage | ev.UserCommandStarted | ev.SessionNamed | ev.AdoptionStarted
        ):
            self.is_blank = False
            self._accepted += 1
        if self.is_open and state.session == self.session.state.session:
            with self.reporting_errors():  # An error in drawing must not end the turn.
                self.transcript(event, state)

    @contextmanager
    def reporting_errors(self, *, unsent: str = "", is_fatal: bool = True) -> Iterator[None]:
        """Show an error without ending the session, and return `unsent` to the draft.

        If no session is open afterwards, an error that `is_fatal` exits the terminal.
        """
        try:
            yield
        except Exception as error:
            self.report(error)
            if unsent:
                self.screen.offer(unsent)
            if is_fatal and not self.is_open:
                self.exit_code = 1
                self.exit()

    def report(self, error: BaseException | None) -> None:
        self.write_failed |= isinstance(error, StorageError)
        if isinstance(error, RefoldError | OSError):
            self.transcript.error(error_text(error, "terminal"))
        elif error:
            self.transcript.error(f"internal error in refold: {error!r}. The session is saved")

    def on_signal(self, number: signal.Signals) -> None:
        if number == signal.SIGINT and (self._is_suspended or not self.screen.echoes):
            return  # It was meant for a child process. The inline screen reads Ctrl-C as a key.
        if number == signal.SIGINT and self.working_since is not None:
            self.stop()
        else:
            self.exit_code = 128 + number
            self.exit()
