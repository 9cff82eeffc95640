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
from refold.sandbox.shell import PATCH_ALONE, calls_apply_patch, patch_in

DEFAULT_TIMEOUT_MS = 120_000
MAX_TIMEOUT_MS = 3_600_000
OUTPUT_BATCH_S = 0.1


class Arguments(Struct):
    cmd: Annotated[str, Meta(min_length=1)]
    workdir: str | None = None
    timeout_ms: Annotated[float, Meta(gt=0)] | None = None


async def _run(bench: Bench, call: Call, arguments: Arguments) -> None:
    command, journal = arguments.cmd, bench.journal
    workdir = _folder(bench.workspace, arguments.workdir)
    if wrapped := patch_in(command):
        await patch.apply(bench, call, wrapped.text, _folder(workdir, wrapped.folder))
        call.exit_code = 0
        return

    if calls_apply_patch(command):
        raise RefoldError(f"Nothing was run. {PATCH_ALONE}")
    timeout_s = min(arguments.timeout_ms or DEFAULT_TIMEOUT_MS, MAX_TIMEOUT_MS) / 1000
    checkpoints = bench.checkpoints
    async with checkpoints.locked():
        prepared = await bench.sandbox.prepare(command)
        await checkpoints.before()
        checkpoints.unseen -= {path for path in checkpoints.unseen if Path(path).name in command}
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
        output = OutputRecorder(journal)
        try:
            ended = await flushing(
                lambda: prepared.run(workdir=workdir, timeout_s=timeout_s, on_output=output.add),
                output.flush,
                OUTPUT_BATCH_S,
            )
            call.exit_code, call.outcome = ended.code, "failed" if ended.code else "ok"
        finally:
            call.output = output.finish()
            call.notes += prepared.notes
            checkpoints.after_command(call.id)
    if ended.timed_out:
        call.outcome = "timed_out"
        call.notes.insert(0, f"Stopped after {timeout_s:g} s. A larger timeout_ms allows longer.")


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
