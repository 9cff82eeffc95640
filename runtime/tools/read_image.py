"""The `read_image` tool, which shows an image file to a model that can see."""

import os
import shlex
from typing import Annotated

from msgspec import Meta, Struct

from refold.events.errors import RefoldError
from refold.events.lazy_regex import lazy_regex
from refold.events.values import Image
from refold.runtime.tools import command, images
from refold.runtime.tools.own_script import output_of
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext

_LIMIT_S = 10
_START = lazy_regex(r"(~|\$TMPDIR|\$\{TMPDIR\})/")


class ImageArguments(Struct):
    path: Annotated[str, Meta(pattern=r"^[^\x00]{1,4096}$")]


async def _run(context: ToolContext, call: ActiveCall, arguments: ImageArguments) -> None:
    model, name = context.journal.state.model, arguments.path
    if not model.vision:
        raise RefoldError(f"{model.name} cannot see images. Tell the user, or use a command.")
    content = await _read(context, call, name)
    try:
        content, kind = images.prepared(content)
    except ValueError as error:
        raise RefoldError(f"{name} {error}. Convert it into $TMPDIR, and read that.") from None
    call.images.append(Image(context.journal.blobs.put(content), kind, name))
    call.output = f"[Image: {name}]"


async def _read(context: ToolContext, call: ActiveCall, name: str) -> bytes:
    """Read a file in the sandbox, which has its own /tmp and lacks the hidden paths."""
    access, most = context.gate.access, images.MAX_IMAGE_BYTES + 1
    start = found[0] if (found := _START.match(name)) else ""
    folder = command.current_folder(context, call)
    if not start.startswith("$") and context.sandbox.is_hidden(
        folder / os.path.expanduser(name), access
    ):
        raise RefoldError(f"{name} is hidden from you.")
    path = start + shlex.quote(name.removeprefix(start))
    script = f'file={path}; test -f "$file" && head -c {most} <"$file"'
    content = await output_of(context, script, folder, limit_s=_LIMIT_S, most_bytes=most)
    if content is None:
        raise RefoldError(f"There is no readable file {name}.")
    return content


READ_IMAGE = Tool(
    "read_image",
    "View an image file, such as a screenshot, a plot or a design: PNG, JPEG, GIF or WebP. A "
    "large one is scaled down to 2,000 pixels.",
    ImageArguments,
    _run,
    kind="read",
    title=lambda arguments: f"Look at {arguments.path}",
    claude_names=("Read",),
    claude_arguments={"path": "file_path"},
    read_only=True,
)
