"""Choose which parts of an earlier reply to send back. Reasoning goes only where it is valid."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from refold.events.history import Step
from refold.events.secrets.redaction import MASK_OPENING
from refold.events.values import Model, Part, Reasoning, Text, ToolCall


def made_by(step: Step, model: Model) -> bool:
    origin = step.model
    return (origin.provider, origin.id, origin.wire) == (model.provider, model.id, model.wire)


def bound(parts: tuple[Part, ...], history: str) -> tuple[Part, ...]:
    """Mark a new reply's signed reasoning with the hash of the history that it covers."""
    return tuple(
        replace(part, bound_to=history) if isinstance(part, Reasoning) and part.signature else part
        for part in parts
    )


def sendable(step: Step, model: Model, history: str) -> list[Part]:
    """Return the parts that `model` may be sent. `history` is the hash of all that precedes."""
    kept = (
        step.reply.parts
        if _signatures_valid(step, model, history)
        else _without_signatures(step, model)
    )
    parts = [part for part in kept if _accepts(model, part)]
    if model.reasoning_filler and not (parts and isinstance(parts[0], Reasoning)):
        parts.insert(0, Reasoning(model.reasoning_filler))
    return parts


def _signatures_valid(step: Step, model: Model, history: str) -> bool:
    """Signatures are valid only for the same model and text, and for some the same history."""
    thoughts = [part for part in step.reply.parts if isinstance(part, Reasoning)]
    if not made_by(step, model) or any(t.signature and MASK_OPENING in t.text for t in thoughts):
        return False
    # A summary, an exclusion or a change of tools all change the hash.
    if model.bound_signatures and any(thought.bound_to != history for thought in thoughts):
        return False
    if model.signed_reasoning and model.wire == "responses":
        return _is_complete_chain(step.reply.parts, model)
    return True


def _is_complete_chain(parts: Sequence[Part], model: Model) -> bool:
    """OpenAI rejects reasoning without the item after it, and that item without its reasoning."""
    ids = (part.id if isinstance(part, Reasoning) else part.item_id for part in parts)
    ends_well = bool(parts) and not isinstance(parts[-1], Reasoning)
    return ends_well and all(ids) and all(_accepts(model, part) for part in parts)


def _without_signatures(step: Step, model: Model) -> Iterator[Part]:
    same_provider = step.model.provider == model.provider
    for part in step.reply.parts:
        if isinstance(part, ToolCall):
            yield replace(part, item_id="", extra={})
        elif isinstance(part, Text):
            yield replace(part, item_id="")
        # The other forms come from services that host many makers' models, so they are dropped.
        elif same_provider and not (part.detail or part.field):
            yield Reasoning(part.text)


def _accepts(model: Model, part: Part) -> bool:
    if isinstance(part, Text):
        return bool(part.text.strip())
    if not isinstance(part, Reasoning):
        return True
    if model.signed_reasoning:
        return bool(part.signature)
    return bool(part.text or (part.signature and not model.reasoning_filler))
