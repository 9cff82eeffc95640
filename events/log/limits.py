"""A bound on what the fold of a log may hold, since it may be someone else's.

Most of a state is shared with the one before. A few small collections are copied instead, and every
past state is kept. So a log that only piled up queued input would cost the square of its length.
"""

from refold.events import types as ev
from refold.events.state import State

MAX_CALLS_IN_A_REPLY = 1000
_COPIES_ALLOWED = 5_000_000
_MORE_PER_EVENT = 100
# Most of a log is these, and none of them adds to a pile.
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
        """What is too much, now that `event` has led to `state`."""
        if type(event) in _HARMLESS:
            return None
        if type(event) is ev.ModelReplied:
            most = MAX_CALLS_IN_A_REPLY
            is_over = len(event.parts) > most and len(event.calls) > most  # The first is quicker.
            return f"one reply makes over {most:,} calls" if is_over else None
        conversation = state.conversation
        state_limits = (
            *(
                conversation.queued,
                conversation.excluded,
                conversation.standing_notes,
                conversation.pending_notes,
                state.jobs,
            ),
            *(
                (conversation.turn.failures, conversation.turn.compactions)
                if conversation.turn
                else ((), ())
            ),
            *(
                (conversation.team.started, conversation.team.finished)
                if conversation.team
                else ((), ())
            ),
        )
        pairs = zip(state_limits, self._counted, strict=True)
        copies = self._copies + sum(len(pile) for pile, counted in pairs if pile is not counted)
        if copies > _COPIES_ALLOWED + _MORE_PER_EVENT * event.seq:
            return "it piles up thousands of queued inputs, notes, failures, exclusions or tasks"
        self._copies, self._counted = copies, state_limits
        return None
