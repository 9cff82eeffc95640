"""External tools: those of MCP servers, and Python functions.

They run outside the sandbox, but their changes to the workspace are still checkpointed.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from refold.events.types import ToolStarted
from refold.events.values import Confinement, Image, ToolSpec
from refold.runtime.tools import images
from refold.runtime.tools.output import KEPT_BYTES, OutputRecorder
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext

Piece = str | bytes  # Text, or the contents of an image file.

_UNCONFINED = Confinement("none", "danger-full-access", network=True, git="writable")


class Returned(NamedTuple):
    pieces: Sequence[Piece]
    failed: bool = False


def external_tool(
    spec: ToolSpec,
    arguments: Any,
    perform: Callable[[Any], Awaitable[Returned]],
    *,
    asks: str = "",
    read_only: bool = False,
) -> Tool:
    """Build a tool that calls `perform` with a value of the type `arguments`.

    If `asks` is not empty, each call needs approval, and `asks` is the reason that is shown.
    """

    async def read(context: ToolContext, call: ActiveCall, given: Any) -> None:
        text = _keep_images(context, call, await perform(given))
        call.output = context.journal.masker.mask(text)[:KEPT_BYTES]

    async def write(context: ToolContext, call: ActiveCall, given: Any) -> None:
        journal, checkpoints = context.journal, context.checkpoints
        async with checkpoints.locked():
            await checkpoints.before()
            started = journal.append(
                ToolStarted(call_id=call.id, tool=call.tool, confinement=_UNCONFINED)
            )
            journal.sync()
            try:
                returned = await perform(given)
            finally:
                checkpoints.after_command(started)
        output = OutputRecorder(journal)
        output.add(_keep_images(context, call, returned).encode())
        call.output = output.finish()

    tool = partial(Tool, spec.name, spec.description, arguments, parameters=spec.parameters)
    return tool(read, read_only=True, asks=asks or None) if read_only else tool(write, asks=asks)


def _keep_images(context: ToolContext, call: ActiveCall, returned: Returned) -> str:
    """Store the images of a result, and return its text with a line in place of each image."""
    call.outcome = "failed" if returned.failed else "ok"
    lines, room = [], images.MAX_TOTAL_BYTES
    for piece in returned.pieces:
        if isinstance(piece, str):
            lines.append(piece.encode(errors="replace").decode())
            continue
        name = f"{call.tool} #{len(call.images) + 1}"
        try:
            is_full = len(call.images) == images.MAX_IMAGES or room < 0
            scaled, kind = (b"", "") if is_full else images.prepared(piece)
            if (room := room - len(scaled)) < 0 or is_full:
                raise ValueError("is past 20 images or 20 MB in all")
        except ValueError as error:
            lines.append(f"[Left out: data that {error}]")
        else:
            call.images.append(Image(context.journal.blobs.put(scaled), kind, name))
            lines.append(f"[Image: {name}]")
    return "\n".join(lines)
