"""The images that a prompt names with `@path`."""

import os
import re
from pathlib import Path

from refold.events.blobs import BlobStore
from refold.events.errors import UsageError
from refold.events.values import Image, Model

MAX_IMAGES = 20
MAX_IMAGE_BYTES = 5 * 2**20
MAX_TOTAL_BYTES = 20 * 2**20  # In base64, that stays under the 32 MB that Anthropic takes.

_SUFFIX = r"\.(?:png|jpe?g|gif|webp)"
# In quotes, or with its spaces escaped as a terminal does for a dropped file.
_MENTION = re.compile(
    rf"""(?<!\S)(?<!\\\s)@(?:(["'])((?:(?!\1).){{1,1024}}?{_SUFFIX})\1"""
    rf"""|((?:\\.|[^\s\\]){{1,1024}}?{_SUFFIX})(?=[.,;:!?)]*+(?:\s|$)))""",
    re.IGNORECASE,
)
# Piped text and code are other people's words, which must not pick files to send.
_QUOTED = re.compile(r"^<stdin>$.*|(`{3,}+).*?(?:\1|\Z)", re.DOTALL | re.MULTILINE)
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}
_OR_JUST_NAME_IT = "To mention the file without attaching it, leave out the @"


def attach(prompt: str, workspace: Path, model: Model, blobs: BlobStore) -> tuple[Image, ...]:
    """Store each image that `prompt` names. Nothing is stored unless all of them can be sent."""
    names = _names_in(prompt)
    if names and not model.vision:
        raise UsageError(
            f"{model.name} cannot see images such as {names[0]}. `refold models` shows which can. "
            + _OR_JUST_NAME_IT
        )
    contents = [_read(workspace / os.path.expanduser(name), name) for name in names]
    if sum(map(len, contents)) > MAX_TOTAL_BYTES:
        raise UsageError("the images of one prompt may take 20 MB together. Send fewer")
    kinds = list(map(_media_type, contents, names))
    return tuple(map(Image, map(blobs.put, contents), kinds, names))


def _names_in(prompt: str) -> list[str]:
    names: dict[str, None] = {}
    for found in _MENTION.finditer(_QUOTED.sub(" ", prompt)) if "@" in prompt else ():
        names[found[2] or re.sub(r"\\(.)", r"\1", found[3])] = None
        if len(names) > MAX_IMAGES:
            raise UsageError(f"a prompt may have {MAX_IMAGES} images. Send fewer")
    return list(names)


def _read(path: Path, name: str) -> bytes:
    if not os.path.isfile(path):  # Opening a pipe would hang.
        raise UsageError(f"there is no image {path}. {_OR_JUST_NAME_IT}")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    if len(content) > MAX_IMAGE_BYTES:
        raise UsageError(f"{name} is over 5 MB. Scale it down or crop it")
    return content


def media_type(content: bytes) -> str | None:
    """None unless it is an image that providers take."""
    fitting = (kind for kind, start in _SIGNATURES.items() if re.match(start, content, re.DOTALL))
    return next(fitting, None)


def _media_type(content: bytes, name: str) -> str:
    if kind := media_type(content):
        return kind
    raise UsageError(f"{name} is not a PNG, JPEG, GIF or WebP image. {_OR_JUST_NAME_IT}")
