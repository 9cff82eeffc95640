"""Carrying out what the user asks, on one session at a time."""

import asyncio
import re
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path

import anyio

from refold.cli.present import formatting
from refold.cli.present.advice import why_it_stopped
from refold.cli.present.fixes import error_text
from refold.cli.terminal import blocks, external_programs
from refold.cli.terminal.approvals import approve
from refold.cli.terminal.dashboard import Dashboard
from refold.cli.terminal.inputs import Inputs
from refold.cli.terminal.screen import Intent, LaunchOptions, Menu, Option, Screen, View
from refold.cli.terminal.slash import history, modes, sessions
from refold.cli.terminal.slash.registry import BY_NAME
from refold.cli.terminal.transcript import Transcript
from refold.events import types as ev
from refold.events.errors import RefoldError, StorageError, UsageError
from refold.events.state import State
from refold.runtime import AccessChoice, Answer, ModelChoice, Session
from refold.runtime.features.subagents.plan_prompts import plan_request_in
from refold.runtime.project.skills import Skill, invoked

_LONG_TURN_S = 10
_SLASH = re.compile(r"/([\w?:.-]*)(?:\s+(.*))?", re.DOTALL)  # Not a path, such as /usr/bin.


class TerminalApp:
    session: Session

    def __init__(self, screen: Screen, launch: LaunchOptions) -> None:
        self.screen, self.launch = screen, launch
        self.transcript = Transcript(screen)
        self.dashboard = Dashboard(self)
        self.inputs = Inputs(self)
        self.working_since: float | None = None
        self.is_open = False
        self.is_blank = False  # It was made here, and holds nothing of the user's.
        self.trusted_folder: Path | None = None  # By --trust, which holds for no other.
        self._job: asyncio.Task[None] | None = None
        self._waiting: anyio.CancelScope | None = None
        self._serving = anyio.CancelScope()
        self._failure: ev.ModelFailed | None = None
        self._accepted = 0  # How many of the user's texts have reached a log.
        self._is_suspended = False
        self._exit_code = 0
        self._write_failed = False

    async def work(self) -> int:
        """Until the user leaves. Returns the exit code."""
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: self._report(context.get("exception")))
        threading.excepthook = lambda fault: loop.call_soon_threadsafe(
            self._report, fault.exc_value
        )
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, self._signalled, number)
        try:
            with self._serving:
                if await sessions.begin(self):
                    await self._serve()
        finally:
            self.inputs.close()
            try:
                await sessions.close(self, for_good=True)
            finally:
                if unsent := self.screen.unsent.strip():
                    self.transcript.quote(f"Not sent:\n{unsent}")
        return self._exit_code

    @property
    def skills(self) -> dict[str, Skill]:
        """Those that the user can call like a command. A command of the same name comes first."""
        found = self.session.project_config.instructions.skills.items()
        return {name: skill for name, skill in found if skill.for_user and name not in BY_NAME}

    @property
    def is_trusted(self) -> bool:
        return self.session.workspace == self.trusted_folder

    def leave(self) -> None:
        self._serving.cancel()

    def new_session(
        self, resume: str | None, choice: ModelChoice, access: AccessChoice, trust: bool
    ) -> Session:
        return Session(
            self.session.workspace if self.is_open else self.launch.workspace,
            resume=resume,
            choice=choice,
            access=access,
            approver=lambda question: approve(self, question),
            trust=trust,
            listeners=[self._listen],
            on_wait=self.transcript.waiting,
        )

    def use(self, session: Session, *, is_blank: bool) -> None:
        self.is_blank = is_blank
        self._write_failed = False
        self.session = self.transcript.session = session
        self.is_open = True
        self.screen.view = self.dashboard
        self.dashboard.completer.forget_files()

    async def put_down(self) -> None:
        """Stop the turn, and close the session."""
        while self._job:
            self.session.interrupt()
            await asyncio.wait([self._job], timeout=0.1)
        try:
            await self.session.__aexit__()
        finally:
            self.is_open = False
            self.screen.view = View()

    async def reopen_after(self, *arguments: str) -> bool:
        """Run a subcommand that changes what a session reads when it opens. True if it did."""
        if not await self.may_close() or await self.refold(*arguments) != 0:
            return False
        await self._reopen()
        return True

    async def may_close(self) -> bool:
        if not (jobs := self.session.jobs):
            return True
        title = f"That stops {formatting.counted(len(jobs), 'background job')}"
        return await self.screen.choose(Menu(title, [Option("Go ahead"), Option("Stay")])) == 0

    def say(self, text: str, *, follow_up: bool = False) -> None:
        """Start a turn, or add to the one that is running."""
        if self._job:
            self.session.queue(text, follow_up=follow_up or self._must_begin_a_turn(text))
        else:
            self.start(lambda: self.session.run(text), unsent=text)

    def start(self, work: Callable[[], Awaitable[Answer | None]], *, unsent: str = "") -> None:
        """Work in the background, while the user goes on typing."""
        self.check_idle()
        self.working_since = time.monotonic()
        self.transcript.activity = "Starting"
        self._job = asyncio.create_task(self._attend(work, unsent))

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
        """For what may take a while between turns. Esc cancels the block."""
        self.working_since = time.monotonic()
        self.transcript.activity = activity
        if self.is_open:
            self.screen.refresh()
        try:
            with anyio.CancelScope() as self._waiting:
                yield
        finally:
            self.working_since = self._waiting = None

    async def refold(self, *arguments: str) -> int:
        """Run one of refold's own subcommands, and return its exit code."""
        workspace = self.session.workspace if self.is_open else self.launch.workspace
        if not workspace.is_dir():
            raise UsageError(f"the folder {workspace} is gone")
        self.screen.print([""])
        self._is_suspended = True
        try:
            async with self.screen.suspended():
                return await external_programs.refold(workspace, arguments)
        finally:
            await anyio.lowlevel.cancel_shielded_checkpoint()  # Its Ctrl-C reaches us too.
            self._is_suspended = False

    def take_back(self) -> None:
        """What is queued returns to the draft."""
        if texts := self.session.withdraw():
            self.screen.offer("\n".join(texts))

    async def _reopen(self) -> None:
        with suppress(StorageError):  # What it could not log is settled as after a crash.
            await self.put_down()
        session = self.new_session(self.session.id, ModelChoice(), AccessChoice(), self.is_trusted)
        self.use(session, is_blank=self.is_blank)
        self.take_back()

    async def _serve(self) -> None:
        if self.launch.prompt:
            self.say(self.launch.prompt)
        while True:
            self.screen.refresh()
            intent = await self.screen.intents.get()
            # A bare command would only be in the way of the next prompt. Up brings it back.
            is_bare = intent.text.startswith("/") and intent.text[1:].strip() in BY_NAME
            with self._surviving(unsent="" if is_bare else intent.text):
                if self._write_failed and intent.action != "leave":
                    await self._reopen()  # A log takes nothing more after a failed write.
                await self._carry_out(intent)

    async def _carry_out(self, intent: Intent) -> None:
        match intent.action:
            case "send" | "follow_up":
                await self._send(intent.text, follow_up=intent.action == "follow_up")
            case "take_back":
                self.take_back()
            case "rewind":
                await history.rewind(self, "")
            case "recall":
                await self.inputs.search_history()
            case "attach":
                await self.inputs.attach_clipboard()
            case "unfold":
                self.transcript.unfold()
            case "next_mode":
                modes.next_mode(self)
            case "leave":
                self.leave()

    async def _send(self, typed: str, *, follow_up: bool) -> None:
        text = typed.strip("\n").rstrip()
        self.inputs.sent.append(text)
        slash = _SLASH.fullmatch(text)
        if slash and slash[2] and plan_request_in(text):
            self.say(text)
        elif slash and (slash[1].lower() in BY_NAME or not self._must_begin_a_turn(text)):
            await self._command(slash[1].lower(), slash[2] or "")
        elif text.startswith(("!", "！")):
            if not (command := text[1:].lstrip("!！").strip()):
                raise UsageError("put a command after the !, as in: !git status")
            private, show = text[1] in "!！", self.transcript.own_output
            self.start(lambda: self.session.run_own(command, show, private=private), unsent=text)
        else:
            self.say(text, follow_up=follow_up)

    def _must_begin_a_turn(self, text: str) -> bool:
        """Only there is a skill expanded, or a graph of tasks ordered."""
        skills = self.session.project_config.instructions.skills
        return text.startswith("/") and bool(plan_request_in(text) or invoked(text, skills))

    async def _command(self, name: str, argument: str) -> None:
        if (command := BY_NAME.get(name)) is None:
            near = get_close_matches(name, [*BY_NAME, *self.skills], n=1)
            fix = f"Did you mean /{near[0]}?" if near else "/help lists them."
            raise UsageError(f"there is no command /{name[:40]}. {fix}")
        if not command.mid_turn:
            self.check_idle(f"/{command.name}")
        if argument and not command.takes:
            raise UsageError(f"/{command.name} takes nothing after it")
        typed = self.session.models.keys.secrets.mask(f"/{command.name} {argument}")
        self.transcript.echo(blocks.typed(typed, self.screen.width))
        await command.run(self, argument)

    async def _attend(self, work: Callable[[], Awaitable[Answer | None]], unsent: str) -> None:
        session = self.session
        began = time.monotonic()
        accepted = self._accepted
        try:
            with self._surviving():
                answer = await self._timed(work())
                while session.state.conversation.queued and (not answer or answer.reason == "done"):
                    answer = await self._timed(session.run_queued())
            with self._surviving():
                self.take_back()  # It was written for a turn that would go on.
            if self._accepted == accepted and unsent:
                self.screen.offer(unsent)
        finally:
            self._job = self.working_since = None
            self.dashboard.completer.forget_files()
            if time.monotonic() - began > _LONG_TURN_S:
                self.screen.ring()
            self.screen.refresh()

    async def _timed(self, work: Awaitable[Answer | None]) -> Answer | None:
        began = self.working_since = time.monotonic()
        accepted = self._accepted
        if (answer := await work) is None:
            return None
        if answer.reason == "interrupted":
            # If no turn began, an undo would take back the one before.
            goes_on = self._accepted > accepted and not self._serving.cancel_called
            advice = " Say what to do instead, or /undo." if goes_on else ""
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
        elif isinstance(event, ev.UserMessage | ev.UserCommandStarted | ev.SessionNamed):
            self.is_blank = False
            self._accepted = self._accepted + 1
        if self.is_open and state.session == self.session.state.session:
            with self._surviving():  # A fault in drawing must not end the turn.
                self.transcript(event, state)

    @contextmanager
    def _surviving(self, *, unsent: str = "") -> Iterator[None]:
        """No error ends the session, and text that it kept from being sent is given back."""
        try:
            yield
        except Exception as error:
            self._report(error)
            if unsent:
                self.screen.offer(unsent)
            if not self.is_open:
                self._exit_code = 1
                self.leave()

    def _report(self, error: BaseException | None) -> None:
        self._write_failed |= isinstance(error, StorageError)
        if isinstance(error, RefoldError | OSError):
            self.transcript.error(error_text(error, "terminal"))
        elif error:
            self.transcript.error(f"a fault in refold itself: {error!r}. The session is saved")

    def _signalled(self, number: signal.Signals) -> None:
        if number == signal.SIGINT and (self._is_suspended or not self.screen.echoes):
            return  # It was meant for another program: on that screen, our Ctrl-C is a key.
        if number == signal.SIGINT and self.working_since is not None:
            self.stop()
        else:
            self._exit_code = 128 + number
            self.leave()
