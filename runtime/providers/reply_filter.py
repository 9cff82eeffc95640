"""Which of a reply's parts go back to a model. Reasoning does only where it is valid."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from refold.events.history import Step
from refold.events.secrets.known_keys import MASK_OPENING
from refold.events.values import Model, Part, Reasoning, Text


def made_by(step: Step, model: Model) -> bool:
    origin = step.model
    return (origin.provider, origin.id, origin.wire) == (model.provider, model.id, model.wire)


def bound(parts: tuple[Part, ...], history: str) -> tuple[Part, ...]:
    """A new reply, with the hash of the history that its signatures cover."""
    return tuple(
        replace(part, bound_to=history) if isinstance(part, Reasoning) and part.signature else part
        for part in parts
    )


def sendable(step: Step, model: Model, history: str) -> list[Part]:
    """`history` is the hash of all that is sent before this step."""
    kept = step.reply.parts if _seals_hold(step, model, history) else _unsealed(step, model)
    parts = [part for part in kept if _takes(model, part)]
    if model.reasoning_filler and not (parts and isinstance(parts[0], Reasoning)):
        parts.insert(0, Reasoning(model.reasoning_filler))
    return parts


def _seals_hold(step: Step, model: Model, history: str) -> bool:
    """A signature holds for the model that made it, for the very text, and in its own place."""
    thoughts = [part for part in step.reply.parts if isinstance(part, Reasoning)]
    if not made_by(step, model) or any(t.signature and MASK_OPENING in t.text for t in thoughts):
        return False
    # Whatever edited the history, be it a summary, an exclusion or a new tool, changed its hash.
    if model.bound_signatures and any(thought.bound_to != history for thought in thoughts):
        return False
    if model.signed_reasoning and model.wire == "responses":
        return _all_come_back(step.reply.parts, model)
    return True


def _all_come_back(parts: Sequence[Part], model: Model) -> bool:
    """OpenAI refuses reasoning without the item after it, and that item without its reasoning."""
    ids = (part.id if isinstance(part, Reasoning) else part.item_id for part in parts)
    ends_well = bool(parts) and not isinstance(parts[-1], Reasoning)
    return ends_well and all(ids) and all(_takes(model, part) for part in parts)


def _unsealed(step: Step, model: Model) -> Iterator[Part]:
    same_provider = step.model.provider == model.provider
    for part in step.reply.parts:
        if not isinstance(part, Reasoning):
            yield replace(part, item_id="")
        # Other forms come from hosts of many makers' models, so they stay with the model.
        elif same_provider and not (part.detail or part.field):
            yield Reasoning(part.text)


def _takes(model: Model, part: Part) -> bool:
    if isinstance(part, Text):
        return bool(part.text.strip())
    if not isinstance(part, Reasoning):
        return True
    if model.signed_reasoning:
        return bool(part.signature)
    return bool(part.text or (part.signature and not model.reasoning_filler))
