"""Find the session, turn, prompt, model and tool call behind each of the agent's checkpoints."""

from itertools import pairwise

from msgspec import Struct

from refold.events import types as ev
from refold.events.errors import Command, UsageError
from refold.events.state import Applied, Conversation, State, snapshot_at

QUOTED_MAX = 1000  # Prompts and commands are cut, since a report may repeat them often.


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
    # Set if no log knows the line, and this commit's git note does. Then `tool` is the agent's
    # name, and there is no turn or call.
    commit: str = ""


def origins(state: State) -> dict[int, Origin]:
    """Return the origins on all branches, keyed by the checkpoint's event number."""
    found, starts = {}, _starts(state)
    for earlier, snapshot in pairwise(state.past):
        if not snapshot.applied or snapshot.applied.last.checkpoint.seq != snapshot.seq:
            continue
        applied = snapshot.applied.last
        seq, command = snapshot.seq, None
        if applied.call.name.endswith(" hook"):  # No tool's name has a space.
            command = applied.call.command
        elif started := starts.get(id(applied.call)):
            seq, command = started.seq, started.command
        task, subagent = _merged_work(earlier.conversation)
        found[snapshot.seq] = Origin(
            session=applied.session,
            turn=len(applied.prompts),
            prompt=applied.prompts.last.text[:QUOTED_MAX] if applied.prompts else "",
            model=applied.model.name,
            tool=applied.call.name,
            call_id=applied.call.id,
            command=command[:QUOTED_MAX] if command else None,
            seq=seq,
            task=task,
            subagent=subagent,
        )
    return found


def applied_by_call(state: State, seq: int) -> list[Applied]:
    """Return the current branch's checkpoints of the call that event `seq` belongs to.

    A command that became a job includes the calls that waited for it.
    """
    if not 1 <= seq <= state.past.last.seq:
        raise UsageError(f"there is no event {seq}: they run from 1 to {state.past.last.seq}")
    starts = _starts(state)
    first_call: dict[int, int] = {}  # For each call, the start of the command that it ran or fed.
    commands: dict[str | None, int] = {}
    for started in starts.values():
        if started.tool != "write_stdin":
            commands[started.command] = started.seq
        is_poll = started.tool == "write_stdin" and started.command is not None
        first_call[started.seq] = commands.get(started.command, 0) if is_poll else started.seq

    def key(applied: Applied) -> int | str:
        started = starts.get(id(applied.call))
        return first_call[started.seq] if started else applied.call.id

    own_ids = [f"{kind}-{seq}" for kind in ("hook", "adopt", "revert")]
    named = (a for a in state.files.applied if a.checkpoint.seq == seq or a.call.id in own_ids)
    wanted = next(map(key, named), first_call.get(seq))
    if wanted is None and seq > 1 and (running := snapshot_at(state, seq - 1).conversation.running):
        wanted = first_call[running.started.seq]
    if wanted is None:
        raise UsageError(
            f"event {seq} is not part of a call on this branch", Command("log"), " lists the events"
        )
    return [applied for applied in state.files.applied if key(applied) == wanted]


def _starts(state: State) -> dict[int, ev.ToolStarted]:
    """Return the start of each call by the `id()` of that call, since call ids can repeat."""
    found = {}
    for snapshot in state.past:
        step, running = snapshot.conversation.step, snapshot.conversation.started
        if step and running and running[-1].started.seq == snapshot.seq:
            found[id(step.open_calls[len(running) - 1])] = running[-1].started
    return found


def _merged_work(conversation: Conversation) -> tuple[str, str]:
    """Return the task and subagent whose work the running call is merging, if any."""
    patch = conversation.running.patch if conversation.running else None
    started = conversation.team.started.get(patch.task) if patch and conversation.team else None
    return (started.task, started.session) if started else ("", "")
