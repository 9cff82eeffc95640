"""Convert what an MCP server returns to text and images."""

import binascii
from collections.abc import Iterator

import msgspec
from mcp import types

from refold.runtime.tools.external import Piece

Contents = types.TextResourceContents | types.BlobResourceContents


def of_result(result: types.CallToolResult) -> Iterator[Piece]:
    yield from map(of_block, result.content)
    data = result.structured_content
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    if data is not None and not _repeats(texts, data):
        yield msgspec.json.encode(data).decode()


def _repeats(texts: list[str], data: object) -> bool:
    """Return whether the text blocks already hold the structured data."""
    values: list[object] = []
    for text in texts:
        try:
            values.append(msgspec.json.decode(text))
        except (ValueError, RecursionError):
            values.append(text)
    # The Python SDK wraps a value that is not an object, and sends each item of a list as a block.
    wrapped = [{"result": value} for value in (*values, *texts, values, texts) if texts]
    return data in [*values, *wrapped]


def of_block(block: types.ContentBlock) -> Piece:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            return _image(block.data)
        case types.EmbeddedResource():
            return of_resource(block.resource)
        case types.ResourceLink():
            return f"[Resource] {line_for(block.uri, block.name, block.description)}"
    return f"[Left out: {block.type}]"


def of_resource(contents: Contents) -> Piece:
    if isinstance(contents, types.TextResourceContents):
        return contents.text
    kind = contents.mime_type or "unknown type"
    if kind.startswith("image/"):
        return _image(contents.blob)
    if kind.startswith("text/") and (content := _decoded(contents.blob)):
        return content.decode(errors="replace")
    return f"[Left out: {contents.uri}, which is binary ({kind})]"


def of_prompt(prompt: types.GetPromptResult) -> str:
    pieces = (of_block(message.content) for message in prompt.messages)
    return "\n\n".join(p if isinstance(p, str) else "[Left out: an image]" for p in pieces)


def line_for(uri: str, name: str, description: str | None) -> str:
    return " ".join(f"{uri} ({name}) {(description or '')[:200]}".split())


def _image(data: str) -> Piece:
    return _decoded(data) or "[Left out: an image that is not base64]"


def _decoded(data: str) -> bytes:
    try:
        return binascii.a2b_base64(data)
    except ValueError:
        return b""
