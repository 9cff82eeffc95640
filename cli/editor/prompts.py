"""Converts a prompt's content blocks to the text and images that a session takes."""

import base64
import json
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from acp import schema

from refold.events.errors import UsageError

Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)


def prompt_of(blocks: Sequence[Block], workspace: Path) -> tuple[str, list[bytes]]:
    said: list[str] = []
    quoted: list[str] = []
    images: list[bytes] = []
    for block in blocks:
        part = block.resource if isinstance(block, schema.EmbeddedResourceContentBlock) else block
        match part:
            case schema.TextContentBlock():
                said.append(part.text)
            case schema.ResourceContentBlock():
                said.append(_name(part.uri, workspace))
            case schema.TextResourceContents():
                said.append(name := _name(part.uri, workspace))
                quoted.append(f"<file name={name}>\n{part.text}\n</file>")
            case schema.ImageContentBlock():
                images.append(_decoded(part.mime_type, part.data))
            case schema.BlobResourceContents():
                images.append(_decoded(part.mime_type, part.blob))
            case _:
                raise UsageError("refold takes text, images and files in a prompt, but no audio")
    # As with piped text, nothing after this tag can name an image to be sent.
    attached = ["<stdin>", *quoted, "</stdin>"] if quoted else []
    text = "\n".join([_joined(said), *attached]).strip()
    if images and not text:
        text = "(see the image)"
    return text, images


def _joined(pieces: Sequence[str]) -> str:
    """Join blocks, adding a newline only where there is no whitespace between two of them."""
    parts = [""]
    for piece in pieces:
        if parts[-1][-1:].strip() and piece[:1].strip():
            parts.append("\n")
        parts.append(piece)
    return "".join(parts)


def _name(uri: str, workspace: Path) -> str:
    if uri.startswith("file:///"):
        parts = urlsplit(uri)
        path = Path(unquote(parts.path))
        shown = path.relative_to(workspace) if path.is_relative_to(workspace) else path
        uri = f"{shown}#{parts.fragment}" if parts.fragment else str(shown)
    # Escaped, so that a file's name cannot pass for the mention of an image.
    return re.sub(r"(?<=\s)@", r"\\u0040", json.dumps(uri, ensure_ascii=False))


def _decoded(media_type: str | None, data: str) -> bytes:
    if not (media_type or "").startswith("image/"):
        kind = (media_type or "data of no named type")[:60]
        raise UsageError(f"{kind} cannot be sent. Attach text, or a PNG, JPEG, GIF or WebP image")
    try:
        return base64.b64decode(data)
    except ValueError:
        raise UsageError("an image is not valid base64") from None
