"""What a conversation is told of the memories after a prompt.

What it has been told already is read from its history alone, so that a resume, a rollback, a fork
and a compaction need no bookkeeping. Every note is a standing one: a compaction in the middle of a
turn keeps the latest recall, and each memory that always applies, which has a topic of its own.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from refold.events.errors import RefoldError
from refold.events.history import Item, estimate_tokens, uncompacted
from refold.events.state import Conversation
from refold.events.types import ContextAdded, Warned
from refold.runtime.features.memory.file import Memory
from refold.runtime.features.memory.index import Index
from refold.runtime.features.memory.relevance import relevant
from refold.runtime.features.memory.store import ALWAYS_TOKENS, Memories

RECALL_TOKENS = 500
MAX_RECALLED = 8

_RELEVANT = "The user saved these notes earlier. Use those that apply; they may be out of date."
_ALWAYS = "The user saved this preference. Keep to it unless they say otherwise."
# Without its text, which must not be sent again once it has left the context.
_FORGOTTEN = "The user has withdrawn saved note [{}], given in event {}. Stop relying on it."


def recall(
    memories: Memories, conversation: Conversation, prompt: str, warned: set[Warned]
) -> list[ContextAdded | Warned]:
    """The events to append. A warning is given once, and then added to `warned`."""
    try:
        events = memories.storage.ask(
            lambda index: [*_events(memories, index, conversation, prompt)]
        )
    except RefoldError as error:  # The work can go on without.
        events = [Warned(text=f"nothing was recalled: {error}")]
    events = [event for event in events if event not in warned]
    warned.update(event for event in events if isinstance(event, Warned))
    return events


def _events(
    memories: Memories, index: Index, conversation: Conversation, prompt: str
) -> Iterator[ContextAdded | Warned]:
    yield from (Warned(text=text) for text in memories.warnings_from(index))
    # A summary may carry on what it replaced.
    for memory_id, note in _given(uncompacted(conversation.history)).items():
        if not index.has(memory_id):
            text = _FORGOTTEN.format(memory_id, note.seq)
            yield ContextAdded(topic=note.topic, text=text, standing=True, forgotten=memory_id)

    given = {*_given(conversation.history)}
    # The user's and the project's. Only a file that was edited, or a move, can exceed this.
    for memory in _fitting(index.standing(memories.scopes), 2 * ALWAYS_TOKENS):
        if memory.id not in given:
            given.add(memory.id)
            yield _note(f"memory {memory.id}", _ALWAYS, [memory])
    # Cut before those given are left out, or asking again would bring ever weaker matches.
    best = _fitting(islice(relevant(index, prompt, memories.scopes), MAX_RECALLED), RECALL_TOKENS)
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
    """The note that last gave each memory, unless it was withdrawn since."""
    given: dict[str, ContextAdded] = {}
    for note in (item for item in items if isinstance(item, ContextAdded)):
        given |= dict.fromkeys(note.memories, note)
        given.pop(note.forgotten, None)
    return given
