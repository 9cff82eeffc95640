"""The `write_stdin` tool, which waits for a background job, sends it input or stops it."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from refold.events.errors import RefoldError
from refold.events.types import ToolStarted
from refold.runtime.tools.job_call import (
    Milliseconds,
    Tokens,
    extra_reach,
    follow,
    lock_if_writing,
    output_limit,
    wait_for,
)
from refold.runtime.tools.jobs import Job
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext

_INTERRUPT = "\x03"


class StdinArguments(Struct):
    session_id: int | None = None
    chars: Annotated[
        str, Meta(description="Input. End a line with \\n. \\u0003 interrupts, \\u0004 ends input.")
    ] = ""
    yield_time_ms: (
        Annotated[
            Milliseconds, Meta(description="Leave it out to wait. 0 only reads the output so far.")
        ]
        | None
    ) = None
    terminate: bool = False
    max_output_tokens: Tokens = None


async def _write_stdin(context: ToolContext, call: ActiveCall, arguments: StdinArguments) -> None:
    started = ToolStarted(call_id=call.id, tool=call.tool)
    if arguments.session_id is None:
        context.journal.append(started)
        call.output = context.jobs.listing()
        return
    job = context.jobs.named(arguments.session_id)
    call.limit = output_limit(context, arguments.max_output_tokens)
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
        await wait_for(context, job, arguments.yield_time_ms, watch=bool(text))

    async with lock_if_writing(context, job.access):
        await context.checkpoints.before(wait=not job.confinement.recorded)
        context.journal.append(replace(started, command=job.command, confinement=job.confinement))
        context.journal.sync()
        await follow(context, call, job, work)
    if stopping:
        call.outcome = "ok"
        if call.exit_code and was_alive:
            call.notes.insert(0, f"Job {job.id} was stopped, as you asked.")


async def _allow_input(context: ToolContext, call: ActiveCall, job: Job, text: str) -> None:
    if not (job.process and job.process.accepts_input):
        raise RefoldError("Its input is closed. Start the command with stdin or tty to feed it.")
    # Input runs with the job's own access, which may be more than the session now allows.
    access, own = context.gate.access, job.access
    is_freer = own.sandbox == "danger-full-access" or not set(access.hidden) <= set(own.hidden)
    is_freer |= not set(own.writable) <= set(access.writable)
    outside = is_freer or (access.sandbox == "read-only" and own.sandbox != "read-only")
    await context.gate.input(call.id, text, job.workdir, extra_reach(access, outside, own.network))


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
