"""Attaches images to a prompt, either from `@path` mentions or from given bytes."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from refold.events.errors import Command, UsageError
from refold.events.store.blobs import BlobStore
from refold.events.types import UserMessage
from refold.events.values import Image, Model
from refold.runtime.providers.image_scaling import scaled_to_fit

MAX_IMAGES = 20
MAX_IMAGE_BYTES = 32 * 2**20  # Before it is scaled down.
MAX_TOTAL_BYTES = 20 * 2**20  # In base64, this stays under Anthropic's limit of 32 MB.

_SUFFIX = r"\.(?:png|jpe?g|gif|webp)"
# A path is either quoted, or has its spaces escaped as a terminal does for a dropped file.
_MENTION = (
    rf"""(?i)(?<!\S)(?<!\\\s)@(?:(["'])((?:(?!\1).){{1,1024}}?{_SUFFIX})\1"""
    rf"""|((?:\\.|[^\s\\]){{1,1024}}?{_SUFFIX})(?=[.,;:!?)]*+(?:\s|$)))"""
)
# Piped text and code blocks may come from other people, so they must not attach files.
_QUOTED = r"(?sm)^<stdin>$.*|(`{3,}+).*?(?:\1|\Z)"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}
_OR_JUST_NAME_IT = "To mention the file without attaching it, leave out the @"


def attach(prompt: str, workspace: Path, model: Model, blobs: BlobStore) -> tuple[Image, ...]:
    """Store each image that `prompt` names. Nothing is stored unless all of them can be sent."""
    paths = {name: workspace / os.path.expanduser(name) for name in _names_in(prompt)}
    contents = {name: _read(path, name) for name, path in paths.items()}
    return _stored(contents, model, blobs, _OR_JUST_NAME_IT)


def with_images(
    message: UserMessage, given: Sequence[bytes], model: Model, blobs: BlobStore
) -> UserMessage:
    """Add images to a message. Its existing images count towards the limits."""
    if not given:
        return message
    contents = {image.name: blobs[image.blob] for image in message.images}
    contents |= {f"image {number}": content for number, content in enumerate(given, 1)}
    return replace(message, images=_stored(contents, model, blobs, "Leave it out"))


def _stored(
    contents: Mapping[str, bytes], model: Model, blobs: BlobStore, advice: str
) -> tuple[Image, ...]:
    _check_count(len(contents))
    fitted, kinds = [], []
    for name, content in contents.items():
        if not model.vision:
            raise UsageError(
                f"{model.name} cannot see images such as {name}",
                Command("models"),
                f" shows which can. {advice}",
            )
        try:
            scaled, kind = prepared(content)
        except ValueError as error:
            raise UsageError(f"{name} {error}. {advice}") from None
        fitted.append(scaled)
        kinds.append(kind)
    if sum(map(len, fitted)) > MAX_TOTAL_BYTES:
        raise UsageError("the images of one prompt may take 20 MB together. Send fewer")
    return tuple(map(Image, map(blobs.put, fitted), kinds, contents))


def prepared(content: bytes) -> tuple[bytes, str]:
    """Return an image scaled to the providers' limits, and its media type.

    Raise ValueError if it cannot be sent. The message is written to follow the image's name.
    """
    if len(content) > MAX_IMAGE_BYTES:
        raise ValueError("is over 32 MB")
    if not (kind := media_type(content)):
        raise ValueError("is not a PNG, JPEG, GIF or WebP image")
    scaled = scaled_to_fit(content)
    return scaled, media_type(scaled) or kind


def _check_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise UsageError(f"a prompt can have at most {MAX_IMAGES} images. Send fewer")


def _names_in(prompt: str) -> list[str]:
    names: dict[str, None] = {}
    if "@" not in prompt:
        return []
    for found in re.finditer(_MENTION, re.sub(_QUOTED, " ", prompt)) if "@" in prompt else ():
        names[found[2] or re.sub(r"\\(.)", r"\1", found[3])] = None
        _check_count(len(names))
    return list(names)


def _read(path: Path, name: str) -> bytes:
    if not os.path.isfile(path):  # Opening a pipe would hang.
        raise UsageError(f"there is no image {path}. {_OR_JUST_NAME_IT}")
    try:
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None


def media_type(content: bytes) -> str | None:
    """Return the media type of an image, or None if providers do not accept its format."""
    fitting = (kind for kind, start in _SIGNATURES.items() if re.match(start, content, re.DOTALL))
    return next(fitting, None)
