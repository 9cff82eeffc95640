"""Runs `refold -p`: one prompt, with the answer on stdout and progress on stderr."""

import gc
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

import anyio

from refold.cli.output import say, say_json, tell, waiting, write
from refold.cli.present import formatting
from refold.cli.present.advice import why_it_stopped
from refold.cli.progress import ProgressPrinter
from refold.cli.stdin import piped_text
from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.log.journal import Listener
from refold.events.state import State
from refold.runtime import AccessChoice, Answer, ModelChoice, Session
from refold.runtime.concurrency import background_tasks
from refold.runtime.features.registry import default_features
from refold.runtime.session.prompts import MAX_PROMPT_BYTES, check_prompt

Work = Callable[[Session], Awaitable[Answer]]
EXIT_CODES: dict[ev.Ending, int] = {"done": 0, "budget": 3, "interrupted": 130}


def full_prompt(prompt: str, *, wait_for_stdin: bool) -> str:
    """Return the prompt with any piped input appended."""
    piped = piped_text(MAX_PROMPT_BYTES, expected=wait_for_stdin or not prompt)
    whole = (
        f"{prompt}\n\n<stdin>\n{piped}\n</stdin>" if prompt and piped.strip() else prompt or piped
    )
    check_prompt(whole, default_features())
    return whole


class Headless:
    """Runs a session without a user, and reports the result."""

    def __init__(self, *, as_json: bool, trust: bool = False, worktree: bool = False) -> None:
        self._as_json, self._trust, self._worktree = as_json, trust, worktree
        self._progress = ProgressPrinter()
        self._session: Session | None = None
        self._last_failure: ev.ModelFailed | None = None

    async def run(
        self,
        work: Work,
        workspace: Path,
        resume: str | None,
        choice: ModelChoice,
        access: AccessChoice,
    ) -> int:
        """Do one piece of work that needs the model, and return the exit code."""
        began, progress = time.monotonic(), self._progress
        listeners: list[Listener] = [progress, self._on_event]
        with waiting("copying the project") if self._worktree else nullcontext():
            session = Session(
                workspace,
                resume=resume,
                worktree=self._worktree,
                choice=choice,
                access=access,
                trust=self._trust,
                listeners=listeners,
                on_wait=progress.waiting,
            )
        async with session:
            for warning in session.project.new_warnings():
                tell(f"refold: {warning}", "yellow")
            session.models.check_key()
            self._session = session
            if session.workspace != workspace:
                tell(f"Working in {session.workspace}, this session's folder.", "yellow")
            before, code = session.state.spent, 1
            async with _handling_signals(session, progress):
                try:
                    answer = await work(session)
                except RefoldError as error:
                    answer = Answer("failed", "", str(error), session.state.spent - before)
                    code = error.exit_code
        self._report(session, answer, time.monotonic() - began)
        return EXIT_CODES.get(answer.reason, code)

    def _on_event(self, event: ev.Event, line: bytes, state: State) -> None:
        if isinstance(event, ev.ModelFailed):
            self._last_failure = event
        elif isinstance(event, ev.ModelRequested) and not gc.isenabled():
            gc.freeze()  # Objects from start-up live until exit, so never scan them.
            gc.enable()
        if self._as_json:
            try:
                write(line)
            except OSError:  # The program that reads our output has exited.
                if self._session:
                    self._session.interrupt()

    def _report(self, session: Session, answer: Answer, took_s: float) -> None:
        with suppress(BrokenPipeError):
            if self._as_json:
                say_json(_result(session, answer))
            elif answer.text:
                say(answer.text.rstrip())
        spent = answer.spent
        tell(f"{formatting.tokens(spent.usage)} · {formatting.cost(spent)} · {took_s:.1f} s", "dim")
        tell(f"session {session.id} · head {session.head}", "dim")
        if session.project.is_worktree:
            tell(f"To bring its work into the project: refold merge {session.id}", "dim")
        if answer.reason == "interrupted":
            tell('refold: interrupted. To continue, run: refold --continue -p "..."', "yellow")
        elif answer.reason != "done":
            why = why_it_stopped(answer, self._last_failure, session, "shell")
            tell(f"refold: {why}", "red")


@asynccontextmanager
async def _handling_signals(session: Session, progress: ProgressPrinter) -> AsyncIterator[None]:
    """Show waits, and turn Ctrl-C, SIGTERM and a closed terminal into an interrupt."""
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    wanted = [number for number in endings if signal.getsignal(number) != signal.SIG_IGN]

    async def interrupt_on(signals: AsyncIterator[signal.Signals]) -> None:
        interrupted = False
        async for number in signals:
            if interrupted and number == signal.SIGINT:
                os._exit(EXIT_CODES["interrupted"])  # The log is safe at any point.
            interrupted = True
            session.interrupt()

    with anyio.open_signal_receiver(*wanted) as signals:
        async with background_tasks(lambda: interrupt_on(signals), progress.show_waits):
            yield


def _result(session: Session, answer: Answer) -> dict[str, object]:
    usage = answer.spent.usage
    return {
        "type": "result",
        "session": session.id,
        "text": answer.text,
        "usage": {"input": usage.input, "cache_read": usage.cache_read, "output": usage.output},
        "cost": answer.spent.known_cost,
        "head": session.head,
        "reason": answer.reason,
        "message": answer.message,
    }
