"""`exec_command` and `write_stdin`: a shell command in the sandbox, and the job it may become."""

import asyncio
import os
import re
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
from refold.events.history import HEAD_CHARS, TAIL_CHARS
from refold.events.types import ToolStarted
from refold.runtime.concurrency import flushing
from refold.runtime.permissions.judge import Reach
from refold.runtime.permissions.programs import only_reads
from refold.runtime.tools import patch, shell_state
from refold.runtime.tools.jobs import Job
from refold.runtime.tools.output import NOT_UTF8
from refold.runtime.tools.schema import UNLISTED
from refold.runtime.tools.tool import (
    ActiveCall,
    Tool,
    ToolContext,
    Work,
)
from refold.runtime.tools.waiting import is_build
from refold.sandbox.recording.command import CannotSave, RecordedCommand
from refold.sandbox.shell.patch_calls import PATCH_ALONE, calls_apply_patch, patch_in

WAIT_S = 600
START_S = 5  # How long a background command gets to start listening, or to fail.
BASH_OUTPUT_CHARS = 16_000
MAX_WAIT_MS = 3_600_000
OUTPUT_BATCH_S = 0.1
_LISTS_PROCESSES = re.compile(r"\b(?:pkill|pgrep|ps) ")
_INTERRUPT = "\x03"
_WHOLE = Meta(extra_json_schema={"type": "integer"})  # A fraction is accepted too.


_Milliseconds = Annotated[float, Meta(ge=0), _WHOLE]
_Tokens = Annotated[Annotated[int, Meta(ge=1)] | None, UNLISTED]  # Codex's tools have this limit.
_STILL_RUNNING = {
    "server": "It keeps serving or watching{ports}, so later commands can use it.",
    "input": "It is waiting for input.",
    "slow": f"It has not ended in {WAIT_S // 60} minutes. You will be told when it does.",
    "user": "The user sent it to the background. You will be told when it ends.",
    "asked": "You will be told when it ends.",
}


class ExecArguments(Struct):
    cmd: Annotated[str, Meta(min_length=1)]
    workdir: Annotated[str, Meta(description="Default: the working directory.")] | None = None
    background: Annotated[
        bool, Meta(description="Return once it has started, as for a server or a watcher.")
    ] = False
    timeout_ms: (
        Annotated[float, Meta(gt=0, description="Kill it after this long. Default: never."), _WHOLE]
        | None
    ) = None
    stdin: Annotated[bool, Meta(description="Keep its input open, for write_stdin.")] = False
    tty: Annotated[bool, Meta(description="Give it a terminal, if it is interactive.")] = False
    network: Annotated[bool, Meta(description="It needs the network, as installs do.")] = False
    outside_sandbox: Annotated[
        bool, Meta(description="A last resort, after the sandbox has blocked it.")
    ] = False
    reason: Annotated[
        str, Meta(description="Tells the user why it needs network or outside_sandbox.")
    ] = ""
    writable: Annotated[list[str], UNLISTED] = []  # The note on a refused write tells of it.
    yield_time_ms: Annotated[_Milliseconds | None, UNLISTED] = None
    max_output_tokens: _Tokens = None


class StdinArguments(Struct):
    session_id: int | None = None
    chars: Annotated[
        str, Meta(description="Input. End a line with \\n. \\u0003 interrupts, \\u0004 ends input.")
    ] = ""
    yield_time_ms: (
        Annotated[
            _Milliseconds, Meta(description="Leave it out to wait. 0 only reads the output so far.")
        ]
        | None
    ) = None
    terminate: bool = False
    max_output_tokens: _Tokens = None


class BashArguments(Struct):
    command: str


async def _exec(context: ToolContext, call: ActiveCall, arguments: ExecArguments) -> None:
    workdir = folder_in(current_folder(context, call), arguments.workdir)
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
        call.id,
        arguments.cmd,
        workdir,
        reach,
        arguments.reason,
        _more_folders(context, arguments.writable, workdir),
    )
    if command != arguments.cmd:
        call.notes.append(f"The user changed the command. This ran instead: {command}")
    async with _guarding(context, access):
        await context.checkpoints.before()
        job, work = await _begin(context, call, replace(arguments, cmd=command), workdir, access)
        await _attend(context, call, job, work)
    if _keeps_shell(context) and job.exit:
        await shell_state.save(context, call, job.recorded.owner)


def _more_folders(context: ToolContext, names: list[str], workdir: Path) -> list[str]:
    """Return the real paths of the named folders that commands cannot write already."""
    access = context.gate.access
    if not names or access.sandbox != "workspace-write":
        return []
    allowed = context.sandbox.writable_paths(access)
    home = context.sandbox.environment.get("HOME", "~")
    spelled = (re.sub(r"^~(?=/|$)", lambda _: home, name) for name in names)
    folders = dict.fromkeys(folder_in(workdir, name).resolve() for name in spelled)
    return [str(each) for each in folders if not any(map(each.is_relative_to, allowed))]


def _keeps_shell(context: ToolContext) -> bool:
    return context.gate.access.harness == "bash"


def current_folder(context: ToolContext, call: ActiveCall | None = None) -> Path:
    """Return the folder that the next command starts in."""
    return shell_state.folder_of(context, call) if _keeps_shell(context) else context.workspace


def is_reader(context: ToolContext, arguments: ExecArguments) -> bool:
    """Whether the read-only sandbox would give the same result as the session's own."""
    wants_more = arguments.network or arguments.outside_sandbox or arguments.stdin or arguments.tty
    is_confined = context.gate.access.sandbox != "danger-full-access"
    is_plain = not (
        wants_more or arguments.writable or arguments.background or _keeps_shell(context)
    )
    return is_confined and is_plain and only_reads(arguments.cmd)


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

    if _keeps_shell(context):
        shell_state.restore(context, call, prepared, started.seq)
    if _LISTS_PROCESSES.search(arguments.cmd):
        # The script is in the shell's arguments, where a search for processes would match it.
        escaped = "".join(f"\\x{byte:02x}" for byte in prepared.script.encode(errors="replace"))
        prepared.script = f"eval $'{escaped}'"
    call.limit = _output_limit(context, arguments.max_output_tokens)

    async def work() -> None:
        limit_s = arguments.timeout_ms and arguments.timeout_ms / 1000
        await job.start(prepared, stdin=arguments.stdin, tty=arguments.tty, timeout_s=limit_s)
        if arguments.background and arguments.yield_time_ms is None:
            await job.attend(START_S, at_limit="asked", settle=True)
        elif arguments.yield_time_ms and is_build(arguments.cmd) and not arguments.background:
            # Some models give every command a yield time by habit. They would only poll next,
            # and their later calls would run against half of an install.
            await _wait(context, job, None)
        else:
            await _wait(context, job, arguments.yield_time_ms)

    return job, work


async def _wait(context: ToolContext, job: Job, given_ms: float | None, watch: bool = True) -> None:
    context.jobs.attended.append(job)
    try:
        if given_ms is None:
            await job.attend(WAIT_S, at_limit="slow")
        else:
            await job.attend(min(given_ms, MAX_WAIT_MS) / 1000, at_limit="asked", watch=watch)
    finally:
        context.jobs.attended.remove(job)


def _output_limit(context: ToolContext, tokens: int | None) -> int:
    if tokens:
        return min(tokens * 4, HEAD_CHARS + TAIL_CHARS)
    return BASH_OUTPUT_CHARS if _keeps_shell(context) else 0


def report(context: ToolContext, call: ActiveCall, job: Job) -> None:
    """Fill in the first open call with what is new of its job."""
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
    if _keeps_shell(context):
        how = "Use ps and kill to stop it."
    call.yielded = job.yielded
    call.notes.append(f"{what} running with session ID {job.id}. {why} {how}")
    if job.open_ports:
        call.notes += job.open_ports.new_notes()
        context.jobs.log_connections()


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
    call.limit = _output_limit(context, arguments.max_output_tokens)
    was_alive = job.alive
    stopping = arguments.terminate or (arguments.chars == _INTERRUPT and not job.has_terminal)
    text = arguments.chars if job.alive and not stopping else ""
    if text:
        await _allow_input(context, call, job, text)

    async def work() -> None:
        if stopping:
            await job.stop()
        elif text:
            await job.feed(text)
        await _wait(context, job, arguments.yield_time_ms, watch=bool(text))

    async with _guarding(context, job.access):
        await context.checkpoints.before()
        context.journal.append(replace(started, command=job.command, confinement=job.confinement))
        context.journal.sync()
        await _attend(context, call, job, work)
    if stopping:
        call.outcome = "ok"
        if call.exit_code and was_alive:
            call.notes.insert(0, f"Job {job.id} was stopped, as you asked.")


async def _allow_input(context: ToolContext, call: ActiveCall, job: Job, text: str) -> None:
    if not (job.process and job.process.accepts_input):
        raise RefoldError("Its input is closed. Start the command with stdin or tty to feed it.")
    # Feeding a job uses all that it can reach, which may be more than the session now allows.
    access, own = context.gate.access, job.access
    is_freer = own.sandbox == "danger-full-access" or not set(access.hidden) <= set(own.hidden)
    is_freer |= not set(own.writable) <= set(access.writable)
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
            await _wait(context, job, None)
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


EXEC_COMMAND = Tool(
    "exec_command",
    "Run a bash command, and return its exit code and output. Each call gets a new shell, so cd "
    f"and variables do not carry over. The call waits up to {WAIT_S // 60} minutes for the end, so "
    "run builds and tests as they are, without sleep, & or polling. A server, or a program that "
    "waits for input, goes on as a background job within seconds, and you are told when a job "
    "ends. Long output loses its middle, and recall reads it.",
    ExecArguments,
    _exec,
    kind="execute",
    title=lambda arguments: arguments.cmd,
    claude_names=("Bash",),
    claude_arguments={
        "cmd": "command",
        "reason": "description",
        "timeout_ms": "timeout",
        "background": "run_in_background",
    },
)
WRITE_STDIN = Tool(
    "write_stdin",
    "Control a background job. With only session_id, wait until the job ends or needs input, and "
    "return its new output: one call is enough. Send it input with chars, or stop it with "
    "terminate. With no arguments, list the jobs.",
    StdinArguments,
    _write_stdin,
    kind="execute",
    claude_arguments={"chars": "command"},
)
# Its calls are understood as `exec_command`, so the same rules and hooks apply to both.
BASH = Tool(
    "bash",
    "Run a command in a bash shell, and wait for it. The folder and variables carry over to the "
    "next call. Input is closed. Start a server with & and redirect its output to a file. Output "
    f"over {BASH_OUTPUT_CHARS:,} characters loses its middle.",
    BashArguments,
    kind="execute",
    title=lambda arguments: arguments.command,
)
