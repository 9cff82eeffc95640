"""Find the session, turn, prompt, model and tool call behind each of the agent's checkpoints."""

from itertools import pairwise

from msgspec import Struct

from refold.events.state import Conversation, State
from refold.events.types import ToolStarted

_QUOTED_MAX = 1000  # Prompts and commands are cut, since a report may repeat them often.


class Origin(Struct, frozen=True):
    session: str  # The original session, even if a fork inherited the checkpoint.
    turn: int
    prompt: str
    model: str
    tool: str
    call_id: str
    command: str | None
    seq: int  # The call's `tool_started`.
    task: str = ""  # Set if a `delegate` call merged a subagent's work.
    subagent: str = ""  # That subagent's session id.


def origins(state: State) -> dict[int, Origin]:
    """Return the origins on all branches, keyed by the checkpoint's event number."""
    found = {}
    starts: dict[int, ToolStarted] = {}  # By the `id()` of the call, since call ids can repeat.
    for earlier, snapshot in pairwise(state.past):
        if (running := snapshot.conversation.running) and (step := snapshot.conversation.step):
            starts[id(step.open_calls[0])] = running.started
        if not snapshot.applied or snapshot.applied.last.checkpoint.seq != snapshot.seq:
            continue
        applied = snapshot.applied.last
        seq, command = snapshot.seq, None
        if applied.call.name.endswith(" hook"):  # No tool's name has a space.
            command = applied.call.command
        elif started := starts.get(id(applied.call)):  # A job's call finished earlier.
            seq, command = started.seq, started.command
        task, subagent = _merged_work(earlier.conversation)
        found[snapshot.seq] = Origin(
            session=applied.session,
            turn=len(applied.prompts),
            prompt=applied.prompts.last.text[:_QUOTED_MAX] if applied.prompts else "",
            model=applied.model.name,
            tool=applied.call.name,
            call_id=applied.call.id,
            command=command[:_QUOTED_MAX] if command else None,
            seq=seq,
            task=task,
            subagent=subagent,
        )
    return found


def _merged_work(conversation: Conversation) -> tuple[str, str]:
    """Return the task and subagent whose work the running call is merging, if any."""
    patch = conversation.running.patch if conversation.running else None
    started = conversation.team.started.get(patch.task) if patch and conversation.team else None
    return (started.task, started.session) if started else ("", "")
