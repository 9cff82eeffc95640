"""Runs a short script of refold's own, which sees the files as the model's commands do."""

from pathlib import Path

from msgspec.structs import replace

from refold.runtime.tools.tool import ToolContext


async def output_of(
    context: ToolContext,
    script: str,
    folder: Path,
    *,
    limit_s: float,
    most_bytes: int,
    confine: bool = False,
) -> bytes | None:
    """Return the start of what a script prints, or None if it fails. It cannot edit the project.

    With `confine` it has no network or package caches, and is sandboxed even if the model's
    commands are not.
    """
    access, printed = context.gate.access, bytearray()
    if confine:
        access = replace(access, network=False, allow_hosts=())
    if confine or access.sandbox == "workspace-write":
        access = replace(access, sandbox="read-only")
    prepared = await context.sandbox.prepare(script, access, bare=confine)
    ended = await prepared.run(
        workdir=folder,
        timeout_s=limit_s,
        on_output=lambda chunk: printed.extend(chunk[: most_bytes - len(printed)]),
    )
    return None if ended.code or ended.timed_out else bytes(printed)
