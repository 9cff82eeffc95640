"""What `exec_command` and `write_stdin` share: waiting for a job, and reporting on it."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Annotated

from msgspec import Meta

from refold.events.access import Access
from refold.events.errors import RefoldError
from refold.events.history import HEAD_CHARS, TAIL_CHARS
from refold.runtime.concurrency import flushing
from refold.runtime.permissions.judge import Reach
from refold.runtime.tools.jobs import Job
from refold.runtime.tools.output import NOT_UTF8
from refold.runtime.tools.schema import UNLISTED
from refold.runtime.tools.tool import ActiveCall, ToolContext, Work
from refold.sandbox.recording.command import CannotSave

WAIT_S = 600
BASH_OUTPUT_CHARS = 16_000
MAX_WAIT_MS = 3_600_000
OUTPUT_BATCH_S = 0.1
WHOLE_NUMBER = Meta(extra_json_schema={"type": "integer"})  # A fraction is accepted too.
Milliseconds = Annotated[float, Meta(ge=0), WHOLE_NUMBER]
Tokens = Annotated[Annotated[int, Meta(ge=1)] | None, UNLISTED]  # Codex's tools have this limit.
_STILL_RUNNING = {
    "server": "It keeps serving or watching{ports}, so later commands can use it.",
    "input": "It is waiting for input.",
    "slow": f"It has not ended in {WAIT_S // 60} minutes. You will be told when it does.",
    "user": "The user sent it to the background. You will be told when it ends.",
    "asked": "You will be told when it ends.",
}


def keeps_shell(context: ToolContext) -> bool:
    return context.gate.access.harness == "bash"


async def wait_for(
    context: ToolContext, job: Job, given_ms: float | None, watch: bool = True
) -> None:
    context.jobs.foreground.append(job)
    try:
        if given_ms is None:
            await job.wait_or_yield(WAIT_S, at_limit="slow")
        else:
            await job.wait_or_yield(
                min(given_ms, MAX_WAIT_MS) / 1000, at_limit="asked", watch=watch
            )
    finally:
        context.jobs.foreground.remove(job)


def output_limit(context: ToolContext, tokens: int | None) -> int:
    if tokens:
        return min(tokens * 4, HEAD_CHARS + TAIL_CHARS)
    return BASH_OUTPUT_CHARS if keeps_shell(context) else 0


def report(context: ToolContext, call: ActiveCall, job: Job) -> None:
    """Fill in a call's result with its job's new output and status."""
    alive = job.alive
    call.output = job.output.finish(last=not alive)
    if job.exit and not job.exit_reported:
        call.exit_code, call.outcome = job.exit.code, "failed" if job.exit.code else "ok"
        job.exit_reported = True
    call.notes += job.new_notes()
    call.trace = job.recorded.take_trace(context.journal.masker.mask)
    if job.output.has_invalid_bytes:
        call.notes.append(NOT_UTF8)
        job.output.has_invalid_bytes = False
    if not alive:
        if job.timed_out_after_s is not None:
            call.outcome = "timed_out"
            call.notes.insert(0, f"Stopped after {job.timed_out_after_s:g} s, its timeout_ms.")
        elif job.id and call.exit_code is None:
            call.notes.append(f"Job {job.id} has ended.")
        context.jobs.drop(job)
        return
    if job.id is None:
        context.jobs.keep(job, call.id)
    if call.exit_code is None:
        call.outcome = "running"
    what = "What it left in the background is" if job.exit else "Process"
    ports = ", ".join(map(str, sorted(job.ports)[:5]))
    why = _STILL_RUNNING[job.yielded or "asked"].format(ports=ports and f" on port {ports}")
    how = "write_stdin waits for it, sends it input or stops it."
    if keeps_shell(context):
        how = "Use ps and kill to stop it."
    call.yielded = job.yielded
    call.notes.append(f"{what} running with session ID {job.id}. {why} {how}")
    if job.open_ports:
        call.notes += job.open_ports.new_notes()
        context.jobs.log_connections()


async def follow(context: ToolContext, call: ActiveCall, job: Job, work: Work) -> None:
    """Run `work`, logging the job's output as it comes, and then log what it changed."""
    running = context.journal.state.conversation.running
    assert running
    try:
        async with _asking_about_losses(context, call, job):
            await flushing(work, partial(_flush, context, job), OUTPUT_BATCH_S)
    finally:
        if job.access.sandbox != "read-only":
            context.checkpoints.after_command(running.started, job.recorded.owner)
        report(context, call, job)


@asynccontextmanager
async def _asking_about_losses(
    context: ToolContext, call: ActiveCall, job: Job
) -> AsyncIterator[None]:
    """Let the recorder ask the user, while the command is paused, if a file cannot be saved."""
    loop = asyncio.get_running_loop()
    questions: list[Future[bool]] = []

    def ask(loss: CannotSave) -> bool:
        question = context.gate.loss(call.id, job.command, loss.path, loss.reason)
        questions.append(asyncio.run_coroutine_threadsafe(question, loop))
        try:
            return questions[0].result()
        except (CancelledError, RefoldError):
            return False

    job.recorded.ask = ask
    try:
        yield
        if questions and not questions[0].done():  # The time to yield passed during the question.
            await asyncio.wrap_future(questions[0])
            await wait_for(context, job, None)
    finally:
        job.recorded.ask = None
        for question in questions:
            question.cancel()


def _flush(context: ToolContext, job: Job) -> None:
    job.output.flush()
    context.jobs.log_connections()


def lock_if_writing(context: ToolContext, access: Access) -> AbstractAsyncContextManager[None]:
    return nullcontext() if access.sandbox == "read-only" else context.checkpoints.locked()


def extra_reach(access: Access, outside: bool, network: bool) -> Reach:
    """Return the access that a command asks for beyond the session's own."""
    if access.sandbox == "danger-full-access":
        return "command"
    if outside:
        return "leave sandbox"
    return "network" if network and not access.network else "command"
