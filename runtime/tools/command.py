"""The `exec_command` and `bash` tools, which run a shell command in the sandbox."""

import os
import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from refold.events.access import Access
from refold.events.errors import RefoldError
from refold.events.lazy_regex import lazy_regex
from refold.events.types import ToolStarted
from refold.runtime.permissions.programs import only_reads
from refold.runtime.tools import patch, shell_state
from refold.runtime.tools.job_call import (
    BASH_OUTPUT_CHARS,
    WAIT_S,
    WHOLE_NUMBER,
    Milliseconds,
    Tokens,
    extra_reach,
    follow,
    keeps_shell,
    lock_if_writing,
    output_limit,
    wait_for,
)
from refold.runtime.tools.jobs import Job
from refold.runtime.tools.schema import UNLISTED
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext, Work
from refold.sandbox.recording.command import RecordedCommand
from refold.sandbox.shell.patch_calls import PATCH_ALONE, calls_apply_patch, patch_in

START_S = 5  # How long a background command gets to start listening, or to fail.
_LISTS_PROCESSES = lazy_regex(r"\b(?:pkill|pgrep|ps) ")


class ExecArguments(Struct):
    cmd: Annotated[str, Meta(min_length=1)]
    workdir: Annotated[str, Meta(description="Default: the working directory.")] | None = None
    background: Annotated[
        bool, Meta(description="Return once it has started, as for a server or a watcher.")
    ] = False
    timeout_ms: (
        Annotated[
            float, Meta(gt=0, description="Kill it after this long. Default: never."), WHOLE_NUMBER
        ]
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
    writable: Annotated[list[str], UNLISTED] = []  # Only the note on a refused write mentions it.
    yield_time_ms: Annotated[Milliseconds | None, UNLISTED] = None
    max_output_tokens: Tokens = None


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
    reach = extra_reach(context.gate.access, arguments.outside_sandbox, arguments.network)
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
    async with lock_if_writing(context, access):
        await context.checkpoints.before(wait=False)
        if context.checkpoints.is_partial and not await _is_followed(context, command, access):
            await context.checkpoints.before()
        job, work = await _begin(context, call, replace(arguments, cmd=command), workdir, access)
        await follow(context, call, job, work)
    if keeps_shell(context) and job.exit:
        await shell_state.save(context, call, job.recorded.owner)


async def _is_followed(context: ToolContext, command: str, access: Access) -> bool:
    """Say whether a command can only change the project through writes that are recorded."""
    confinement = (await context.sandbox.prepare(command, access)).confinement
    return confinement.recorded or confinement.mode == "read-only"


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


def current_folder(context: ToolContext, call: ActiveCall | None = None) -> Path:
    """Return the folder that the next command starts in."""
    return shell_state.folder_of(context, call) if keeps_shell(context) else context.workspace


def is_reader(context: ToolContext, arguments: ExecArguments) -> bool:
    """Return whether a command would give the same result in the read-only sandbox."""
    wants_more = arguments.network or arguments.outside_sandbox or arguments.stdin or arguments.tty
    is_confined = context.gate.access.sandbox != "danger-full-access"
    is_plain = not (
        wants_more or arguments.writable or arguments.background or keeps_shell(context)
    )
    return is_confined and is_plain and only_reads(arguments.cmd)


async def begin_reader(
    context: ToolContext, call: ActiveCall, arguments: ExecArguments
) -> tuple[Job, Work] | None:
    """Start a command in the read-only sandbox, which needs no lock.

    Returns None unless the command is allowed without asking.
    """
    workdir = folder_in(context.workspace, arguments.workdir)
    verdict = await context.gate.judge_command(arguments.cmd, workdir)
    if verdict.answer != "allow":
        return None
    await context.gate.enforce(call.id, verdict, arguments.cmd)
    await context.checkpoints.before(wait=False)
    access = replace(context.gate.access, sandbox="read-only")
    return await _begin(context, call, arguments, workdir, access)


async def _begin(
    context: ToolContext, call: ActiveCall, arguments: ExecArguments, workdir: Path, access: Access
) -> tuple[Job, Work]:
    """Log a command's start. Return its job, and a function that runs it and waits."""
    context.jobs.check_room()
    prepared = await context.sandbox.prepare(arguments.cmd, access, workdir=workdir, tag=call.id)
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

    if keeps_shell(context):
        shell_state.restore(context, call, prepared, started.seq)
    if _LISTS_PROCESSES.search(arguments.cmd):
        # The script is in the shell's arguments, where a search for processes would match it.
        escaped = "".join(f"\\x{byte:02x}" for byte in prepared.script.encode(errors="replace"))
        prepared.script = f"eval $'{escaped}'"
    call.limit = output_limit(context, arguments.max_output_tokens)

    async def work() -> None:
        from refold.runtime.tools.waiting import is_build

        limit_s = arguments.timeout_ms and arguments.timeout_ms / 1000
        await job.start(prepared, stdin=arguments.stdin, tty=arguments.tty, timeout_s=limit_s)
        if arguments.background and arguments.yield_time_ms is None:
            await job.wait_or_yield(START_S, at_limit="asked", until_quiet=True)
        elif arguments.yield_time_ms and is_build(arguments.cmd) and not arguments.background:
            # Some models give every command a yield time by habit. They would only poll next,
            # and their later calls would run against half of an install.
            await wait_for(context, job, None)
        else:
            await wait_for(context, job, arguments.yield_time_ms)

    return job, work


def folder_in(base: Path, name: str | None) -> Path:
    if not name:
        return base
    if not os.path.isdir(base / name):
        raise RefoldError(f"There is no folder {name[:300]!r}.")
    return base / name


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
