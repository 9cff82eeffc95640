"""`exec_command`: a shell command in the sandbox."""

import os
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from refold.events.errors import RefoldError
from refold.events.types import ToolStarted
from refold.events.values import ToolSpec
from refold.runtime.pump import flushing
from refold.runtime.tools import patch
from refold.runtime.tools.output import OutputRecorder
from refold.runtime.tools.tool import Bench, Call, Tool, schema
from refold.sandbox.shell import patch_in

DEFAULT_TIMEOUT_MS = 120_000
MAX_TIMEOUT_MS = 3_600_000
OUTPUT_BATCH_S = 0.1


class Arguments(Struct):
    cmd: Annotated[str, Meta(min_length=1)]
    workdir: str | None = None
    timeout_ms: Annotated[float, Meta(gt=0)] | None = None


async def _run(bench: Bench, call: Call, arguments: Arguments) -> None:
    command, journal = arguments.cmd, bench.journal
    if "\0" in command:
        raise RefoldError("A command cannot hold a NUL character.")
    workdir = _folder(bench.workspace, arguments.workdir)
    if wrapped := patch_in(command):
        await patch.apply(bench, call, wrapped.text, _folder(workdir, wrapped.folder))
        call.exit_code = 0
        return

    prepared = await bench.sandbox.prepare(command)
    journal.append(
        ToolStarted(
            call_id=call.id,
            tool=EXEC_COMMAND.spec.name,
            command=command,
            confinement=prepared.confinement,
            git_refs=prepared.git_refs,
        )
    )
    journal.sync()
    timeout_s = min(arguments.timeout_ms or DEFAULT_TIMEOUT_MS, MAX_TIMEOUT_MS) / 1000
    output = OutputRecorder(journal)
    try:
        ended = await flushing(
            lambda: prepared.run(workdir=workdir, timeout_s=timeout_s, on_output=output.add),
            output.flush,
            OUTPUT_BATCH_S,
        )
    finally:
        call.output = output.finish()
    notes = list(ended.notes)
    call.exit_code, call.outcome = ended.code, "failed" if ended.code else "ok"
    if ended.timed_out:
        call.outcome = "timed_out"
        notes.insert(0, f"Stopped after {timeout_s:g} s. A larger timeout_ms allows longer.")
    call.note = "\n".join(notes)


def _folder(base: Path, name: str | None) -> Path:
    if not name:
        return base
    if not os.path.isdir(base / name):
        raise RefoldError(f"There is no folder {name[:300]!r}.")
    return base / name


EXEC_COMMAND = Tool(
    ToolSpec(
        name="exec_command",
        description="Run a command in a new bash shell, without input or a terminal. Returns the "
        "exit code and the output; long output loses its middle.",
        parameters=schema(
            ["cmd"],
            cmd={"type": "string"},
            workdir={"type": "string"},
            timeout_ms={"type": "integer", "description": f"Default {DEFAULT_TIMEOUT_MS}."},
        ),
    ),
    Arguments,
    _run,
)
