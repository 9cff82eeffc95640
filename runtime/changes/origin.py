"""The session, turn, prompt, model and call behind each of the agent's checkpoints."""

from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from refold.events.state import State
from refold.events.types import ToolStarted

_QUOTED_MAX = 1000  # A report may repeat these for every line of a file. The log has the rest.


class Origin(Struct, frozen=True):
    session: str  # Where it happened, also when a fork has inherited it.
    turn: int
    prompt: str
    model: str
    tool: str
    call_id: str
    command: str | None
    seq: int  # The call's `tool_started`.
    task: str = ""  # Set if a `delegate` call merged a subagent's work,
    subagent: str = ""  # and this is that session.


def origins(state: State) -> dict[int, Origin]:
    """By the checkpoint's seq, on every branch."""
    found = {}
    for earlier, moment in pairwise(state.past):
        if moment.applied and (applied := moment.applied.last).checkpoint.seq == moment.seq:
            started = running.started if (running := moment.conversation.running) else None
            if applied.call.name.endswith(" hook"):  # No tool's name has a space.
                hook = applied.call.command
                started = ToolStarted(seq=moment.seq, call_id="", tool="", command=hook)
            found[moment.seq] = Origin(
                session=applied.session,
                turn=len(applied.prompts),
                prompt=applied.prompts.last.text[:_QUOTED_MAX] if applied.prompts else "",
                model=applied.model.name,
                tool=applied.call.name,
                call_id=applied.call.id,
                command=started.command[:_QUOTED_MAX] if started and started.command else None,
                seq=started.seq if started else moment.seq,
            )
            talk = earlier.conversation
            patch = talk.running.patch if talk.running else None
            if patch and talk.team and (task := talk.team.started.get(patch.task)):
                found[moment.seq] = replace(
                    found[moment.seq], task=task.task, subagent=task.session
                )
    return found
