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


class Piles:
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
        talk = state.conversation
        piles = (
            *(talk.queued, talk.excluded, talk.told, talk.untold, state.jobs),
            *((talk.turn.failures, talk.turn.compactions) if talk.turn else ((), ())),
            *((talk.team.started, talk.team.finished) if talk.team else ((), ())),
        )
        pairs = zip(piles, self._counted, strict=True)
        copies = self._copies + sum(len(pile) for pile, counted in pairs if pile is not counted)
        if copies > _COPIES_ALLOWED + _MORE_PER_EVENT * event.seq:
            return "it piles up thousands of queued inputs, notes, failures, exclusions or tasks"
        self._copies, self._counted = copies, piles
        return None
