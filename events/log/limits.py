"""Limit the memory that a log's states can take, since the log may be someone else's.

A state shares most of its data with the previous one, but a few small collections are copied, and
every past state is kept. So a log of nothing but queued input would cost the square of its length.
"""

from refold.events import types as ev
from refold.events.state import State

MAX_CALLS_IN_A_REPLY = 1000
_COPIES_ALLOWED = 5_000_000
_MORE_PER_EVENT = 100
# These make up most of a log, and none of them grows a copied collection.
_HARMLESS = {
    ev.ModelRequested,
    ev.ModelDelta,
    ev.ToolStarted,
    ev.ToolOutput,
    ev.ToolFinished,
    ev.Checkpoint,
}


class StateLimits:
    def __init__(self) -> None:
        self._copies = 0
        self._counted: tuple[object, ...] = (None,) * 9

    def excess(self, state: State, event: ev.Event) -> str | None:
        """Describe the limit that `event` has made `state` exceed, or return None."""
        if type(event) in _HARMLESS:
            return None
        if type(event) is ev.ModelReplied:
            most = MAX_CALLS_IN_A_REPLY
            is_over = len(event.parts) > most and len(event.calls) > most  # The first is quicker.
            return f"one reply makes over {most:,} calls" if is_over else None
        conversation = state.conversation
        turn, team = conversation.turn, conversation.team
        collections = (
            *(conversation.queued, conversation.excluded, state.jobs),
            *(conversation.standing_notes, conversation.pending_notes),
            *((turn.failures, turn.compactions) if turn else ((), ())),
            *((team.started, team.finished) if team else ((), ())),
        )
        pairs = zip(collections, self._counted, strict=True)
        copies = self._copies + sum(len(each) for each, counted in pairs if each is not counted)
        if copies > _COPIES_ALLOWED + _MORE_PER_EVENT * event.seq:
            return "it piles up thousands of queued inputs, notes, failures, exclusions or tasks"
        self._copies, self._counted = copies, collections
        return None
