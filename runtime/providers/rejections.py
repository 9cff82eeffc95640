"""Leave out an image or a tool that a server rejects, since every later request would fail too."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from refold.events.history import Item, Step, images_of
from refold.events.state import State
from refold.events.values import Image, Model, ToolSpec
from refold.runtime.providers.failures import Failure

_ABOUT_A_SCHEMA = r"(?i)schema|parameters|pattern|regex"
_ABOUT_AN_IMAGE = r"(?i)image|vision\b|multi-?modal"


def offered_tools(state: State) -> tuple[ToolSpec, ...]:
    rejected = state.model.rejected_tools
    return tuple(t for t in state.tools if t.name not in rejected) if rejected else state.tools


def without_rejected(state: State, failure: Failure) -> tuple[Model, str] | None:
    """Return the model with what `failure` blames left out, and a note for the user."""
    model = state.model
    if failure.kind not in ("bad_request", "server"):
        return None
    if tool := _blamed_tool(offered_tools(state), failure.message):
        note = f"the tool {tool} is no longer offered to this model"
        return replace(model, rejected_tools=(*model.rejected_tools, tool)), note
    if model.vision and re.search(_ABOUT_AN_IMAGE, failure.message):
        images = _suspect_images(state)
        if blobs := tuple(dict.fromkeys(image.blob for image in images)):
            names = ", ".join(dict.fromkeys(image.name for image in images[:5]))
            note = f"no longer sent to this model: {names}{', and others' * (len(images) > 5)}"
            return replace(model, rejected_images=(*model.rejected_images, *blobs)), note
    return None


def _blamed_tool(tools: tuple[ToolSpec, ...], message: str) -> str | None:
    """Find the tool that an error names or numbers. Only a tool from an outside server counts."""
    if not re.search(_ABOUT_A_SCHEMA, message):
        return None
    words = set(re.findall(r"[\w-]+", message))
    numbered = re.search(
        r"(?:tools|function_declarations)(?:\[0\]\.function_d\w+)?[.\[](\d{1,5})", message
    )
    names = [tool.name for tool in tools if tool.name in words]
    if numbered and int(numbered[1]) < len(tools):
        names.append(tools[int(numbered[1])].name)
    return next((name for name in names if "__" in name), None)


def _suspect_images(state: State) -> list[Image]:
    """Return the images that this model has not yet answered, or else all that are still sent."""
    model, items = state.model, state.conversation.context
    answered = [i for i, item in enumerate(items) if isinstance(item, Step) and _is_by(item, model)]

    def still_sent(among: Iterable[Item]) -> list[Image]:
        images = (image for item in among for image in images_of(item))
        return [image for image in images if image.blob not in model.rejected_images]

    # A step's own images are the results of its calls, so they came after its reply.
    return still_sent(items[answered[-1] if answered else 0 :]) or still_sent(items)


def _is_by(step: Step, model: Model) -> bool:
    return step.model.name == model.name
