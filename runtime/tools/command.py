"""`exec_command` and `write_stdin`: a shell command in the sandbox, and the job it may become."""

import asyncio
import os
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from refold.events.access import Access
from refold.events.errors import RefoldError
from refold.events.types import ToolStarted
from refold.runtime.concurrency import flushing
from refold.runtime.permissions.judge import Reach
from refold.runtime.permissions.programs import only_reads
from refold.runtime.tools import patch
from refold.runtime.tools.jobs import Job
from refold.runtime.tools.tool import (
    ActiveCall,
    Tool,
    ToolContext,
    Work,
)
from refold.sandbox.recording.command import CannotSave, RecordedCommand
from refold.sandbox.shell.patch_calls import PATCH_ALONE, calls_apply_patch, patch_in

YIELD_MS = 10_000
YIELD_AFTER_INPUT_MS = 1000
MAX_WAIT_MS = 3_600_000
OUTPUT_BATCH_S = 0.1
_INTERRUPT = "\x03"
_WHOLE = Meta(extra_json_schema={"type": "integer"})  # A fraction is accepted too.


class ExecArguments(Struct):
    cmd: Annotated[str, Meta(min_length=1)]
    workdir: str | None = None
    yield_time_ms: Annotated[float, Meta(ge=0), _WHOLE] | None = None
    timeout_ms: Annotated[float, Meta(gt=0), _WHOLE] | None = None
    stdin: bool = False
    tty: bool = False
    network: bool = False
    outside_sandbox: bool = False
    reason: str = ""


class StdinArguments(Struct):
    session_id: int | None = None
    chars: str = ""
    yield_time_ms: Annotated[float, Meta(ge=0), _WHOLE] | None = None
    terminate: bool = False


async def _exec(context: ToolContext, call: ActiveCall, arguments: ExecArguments) -> None:
    workdir = folder_in(context.workspace, arguments.workdir)
    if wrapped := patch_in(arguments.cmd):
        await patch.apply(context, call, wrapped.text, folder_in(workdir, wrapped.folder))
        call.exit_code = 0
    elif calls_apply_patch(arguments.cmd):
        raise RefoldError(f"Nothing was run. {PATCH_ALONE}")
    else:
        await run(context, call, arguments, workdir)


async def run(
    context: ToolContext, call: ActiveCall, arguments: ExecArguments, workdir: Path
) -> None:
    reach = _reach(context.gate.access, arguments.outside_sandbox, arguments.network)
    if reach == "leave sandbox" and not arguments.reason.strip():
        raise RefoldError("Nothing was run. outside_sandbox needs a reason, for the user.")
    command, access = await context.gate.command(
        call.id, arguments.cmd, workdir, reach, arguments.reason
    )
    if command != arguments.cmd:
        call.notes.append(f"The user changed the command. This ran instead: {command}")
    async with _guarding(context, access):
        await context.checkpoints.before()
        job, work = await _begin(context, call, replace(arguments, cmd=command), workdir, access)
        await _attend(context, call, job, work)


def is_reader(context: ToolContext, arguments: ExecArguments) -> bool:
    """Whether the read-only sandbox would give the same result as the session's own."""
    wants_more = arguments.network or arguments.outside_sandbox or arguments.stdin or arguments.tty
    is_confined = context.gate.access.sandbox != "danger-full-access"
    return is_confined and not wants_more and only_reads(arguments.cmd)


async def begin_reader(
    context: ToolContext, call: ActiveCall, arguments: ExecArguments
) -> tuple[Job, Work] | None:
    """In the read-only sandbox, which needs no lock. None unless it is allowed without asking."""
    workdir = folder_in(context.workspace, arguments.workdir)
    verdict = await context.gate.weigh(arguments.cmd, workdir)
    if verdict.answer != "allow":
        return None
    await context.gate.enforce(call.id, verdict, arguments.cmd)
    await context.checkpoints.before()
    access = replace(context.gate.access, sandbox="read-only")
    return await _begin(context, call, arguments, workdir, access)


async def _begin(
    context: ToolContext, call: ActiveCall, arguments: ExecArguments, workdir: Path, access: Access
) -> tuple[Job, Work]:
    """Log a command's start. Returns what runs it until it ends or yields."""
    context.jobs.check_room()
    prepared = await context.sandbox.prepare(arguments.cmd, access, tag=call.id)
    started = context.journal.append(
        ToolStarted(
            call_id=call.id,
            tool=call.tool,
            command=arguments.cmd,
            confinement=prepared.confinement,
            git_refs=prepared.git_refs,
        )
    )
    context.journal.sync()
    recorded = RecordedCommand(started.seq, may_lose=access.permission == "full" or None)
    job = Job(context.journal, arguments.cmd, workdir, access, prepared.confinement, recorded)

    async def work() -> None:
        limit_s = arguments.timeout_ms and arguments.timeout_ms / 1000
        await job.start(prepared, stdin=arguments.stdin, tty=arguments.tty, timeout_s=limit_s)
        await job.wait(_seconds(arguments.yield_time_ms, YIELD_MS))

    return job, work


def report(context: ToolContext, call: ActiveCall, job: Job) -> None:
    """Fill in the first open call with what is new of its job."""
    alive = job.alive
    call.output = job.output.finish(last=not alive)
    if job.exit and not job.exit_reported:
        call.exit_code, call.outcome = job.exit.code, "failed" if job.exit.code else "ok"
        job.exit_reported = True
    call.notes += job.new_notes()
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
    call.notes.append(f"{what} running with session ID {job.id}. write_stdin polls or stops it.")


def folder_in(base: Path, name: str | None) -> Path:
    if not name:
        return base
    if not os.path.isdir(base / name):
        raise RefoldError(f"There is no folder {name[:300]!r}.")
    return base / name


async def _write_stdin(context: ToolContext, call: ActiveCall, arguments: StdinArguments) -> None:
    started = ToolStarted(call_id=call.id, tool=call.tool)
    if arguments.session_id is None:
        context.journal.append(started)
        call.output = context.jobs.listing()
        return
    job = context.jobs.named(arguments.session_id)
    stopping = arguments.terminate or (arguments.chars == _INTERRUPT and not job.has_terminal)
    text = arguments.chars if job.alive and not stopping else ""
    if text:
        await _allow_input(context, call, job, text)

    async def work() -> None:
        if stopping:
            await job.stop()
        elif text:
            await job.feed(text)
        usual_ms = YIELD_AFTER_INPUT_MS if text else YIELD_MS
        await job.wait(_seconds(arguments.yield_time_ms, usual_ms))

    async with _guarding(context, job.access):
        await context.checkpoints.before()
        context.journal.append(replace(started, command=job.command, confinement=job.confinement))
        context.journal.sync()
        await _attend(context, call, job, work)
    if stopping:
        call.outcome = "ok"


async def _allow_input(context: ToolContext, call: ActiveCall, job: Job, text: str) -> None:
    if not (job.process and job.process.accepts_input):
        raise RefoldError("Its input is closed. Start the command with stdin or tty to feed it.")
    # Feeding a job uses all that it can reach, which may be more than the session now allows.
    access, own = context.gate.access, job.access
    is_freer = own.sandbox == "danger-full-access" or not set(access.hidden) <= set(own.hidden)
    outside = is_freer or (access.sandbox == "read-only" and own.sandbox != "read-only")
    await context.gate.input(call.id, text, job.workdir, _reach(access, outside, own.network))


async def _attend(context: ToolContext, call: ActiveCall, job: Job, work: Work) -> None:
    """Log a job's output as it comes, and then what it changed."""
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
            await job.wait(YIELD_MS / 1000)
    finally:
        job.recorded.ask = None
        for question in questions:
            question.cancel()


def _flush(context: ToolContext, job: Job) -> None:
    job.output.flush()
    context.jobs.log_connections()


def _guarding(context: ToolContext, access: Access) -> AbstractAsyncContextManager[None]:
    return nullcontext() if access.sandbox == "read-only" else context.checkpoints.locked()


def _reach(access: Access, outside: bool, network: bool) -> Reach:
    """What a command wants beyond what it has."""
    if access.sandbox == "danger-full-access":
        return "command"
    if outside:
        return "leave sandbox"
    return "network" if network and not access.network else "command"


def _seconds(given_ms: float | None, usual_ms: float) -> float:
    return min(usual_ms if given_ms is None else given_ms, MAX_WAIT_MS) / 1000


EXEC_COMMAND = Tool(
    "exec_command",
    "Run a command in a new bash shell. Long output loses its middle. After "
    f"yield_time_ms ({YIELD_MS}) it goes on as a job. Input is closed unless stdin or tty. "
    "network and outside_sandbox ask the user: give a reason.",
    ExecArguments,
    _exec,
    kind="execute",
    title=lambda arguments: arguments.cmd,
    claude_names=("Bash",),
    claude_arguments={"cmd": "command", "reason": "description", "timeout_ms": "timeout"},
)
WRITE_STDIN = Tool(
    "write_stdin",
    "Wait for a job's new output, send it chars (\\u0004 ends input), or terminate "
    "it. Without session_id, list jobs.",
    StdinArguments,
    _write_stdin,
    kind="execute",
    claude_arguments={"chars": "command"},
)
