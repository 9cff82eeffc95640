"""Choose the memories to add to a conversation after a prompt.

What the model already knows is read from the history alone, so a resume, rollback, fork or
compaction needs no extra state. Every note is a standing note. So a compaction in the middle of a
turn keeps the latest recall, and also each always-recalled memory, which has its own topic.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from refold.events.errors import RefoldError
from refold.events.history import Item, estimate_tokens, uncompacted
from refold.events.state import Conversation
from refold.events.types import ContextAdded, Warned
from refold.runtime.features.memory.storage import Memory
from refold.runtime.features.memory.store import ALWAYS_TOKENS, Memories

RECALL_TOKENS = 500
MAX_RECALLED = 8

_RELEVANT = "The user saved these notes earlier. Use those that apply; they may be out of date."
_ALWAYS = "The user saved this preference. Keep to it unless they say otherwise."
# This leaves out the text, which must not be sent again after it has left the context.
_FORGOTTEN = "The user has withdrawn saved note [{}], given in event {}. Stop relying on it."


def recall(
    memories: Memories, conversation: Conversation, prompt: str, warned: set[Warned]
) -> list[ContextAdded | Warned]:
    """Return the events to append for a prompt.

    Each warning is given once and added to `warned`.
    """
    try:
        events = list(_events(memories, conversation, prompt))
    except RefoldError as error:  # The turn can continue without memories.
        events = [Warned(text=f"nothing was recalled: {error}")]
    events = [event for event in events if event not in warned]
    warned.update(event for event in events if isinstance(event, Warned))
    return events


def _events(
    memories: Memories, conversation: Conversation, prompt: str
) -> Iterator[ContextAdded | Warned]:
    index = memories.index()
    yield from (Warned(text=text) for text in memories.warnings())
    # Look at compacted notes too, because a summary may repeat them.
    for memory_id, note in _given(uncompacted(conversation.history)).items():
        if memory_id not in index.ids:
            text = _FORGOTTEN.format(memory_id, note.seq)
            yield ContextAdded(topic=note.topic, text=text, standing=True, forgotten=memory_id)

    given = {*_given(conversation.history)}
    # The budget is the user's plus the project's. Only an edited file or a move can exceed it.
    always = (memory for memory in index.always if memory.project in memories.scopes)
    for memory in _fitting(always, 2 * ALWAYS_TOKENS):
        if memory.id not in given:
            given.add(memory.id)
            yield _note(f"memory {memory.id}", _ALWAYS, [memory])
    # Apply the limit before dropping known memories. Otherwise, repeating a prompt would recall
    # weaker and weaker matches.
    best = _fitting(islice(index.relevant(prompt, memories.scopes), MAX_RECALLED), RECALL_TOKENS)
    if fresh := [memory for memory in best if memory.id not in given]:
        yield _note("memory", _RELEVANT, fresh)


def _note(topic: str, heading: str, memories: Collection[Memory]) -> ContextAdded:
    lines = (f"[{memory.id}] {memory.text}".replace("\n", "\n  ") for memory in memories)
    ids = tuple(memory.id for memory in memories)
    return ContextAdded(topic=topic, text="\n".join([heading, *lines]), standing=True, memories=ids)


def _fitting(memories: Iterable[Memory], room: int) -> Iterator[Memory]:
    for memory in memories:
        if (tokens := estimate_tokens(memory.text)) <= room:
            room -= tokens
            yield memory


def _given(items: Iterable[Item]) -> dict[str, ContextAdded]:
    """Map each memory's id to the note that last gave it, unless it has been withdrawn since."""
    given: dict[str, ContextAdded] = {}
    for note in (item for item in items if isinstance(item, ContextAdded)):
        given |= dict.fromkeys(note.memories, note)
        given.pop(note.forgotten, None)
    return given
