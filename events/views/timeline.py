"""Look up points in a session, and the files and branches at each."""

import re
from collections.abc import Iterator
from itertools import dropwhile

from msgspec import Struct

from refold.events import types as ev
from refold.events.chain import Chain
from refold.events.errors import UsageError
from refold.events.files import FileRecord
from refold.events.state import Applied, Snapshot, State, UndoPoint, snapshot_at


def point_named(name: str, state: State, last_seq: int) -> int:
    """Return the event number for a point: a number, `turn:N` (before prompt N) or `start`."""
    name, prompts = name.strip().lower(), list(state.conversation.prompts)
    if name == "start":
        return 1
    if not (found := re.fullmatch(r"(turn:)?\s*([0-9]{1,12})", name)):
        raise UsageError(f"{name[:40]!r} is not a point. Use an event's number, turn:N or start")
    number = int(found[2])
    if found[1] and not 1 <= number <= len(prompts):
        raise UsageError(f"there is no turn {number}: this branch has {len(prompts)}")
    if not found[1] and not 1 <= number <= last_seq:
        raise UsageError(f"there is no event {number}: they run from 1 to {last_seq}")
    return point_before(prompts[number - 1], state) if found[1] else number


def point_before(mark: UndoPoint, state: State) -> int:
    """Return the point just before a user's action, and before any hooks of that prompt."""
    point = mark.seq - 1
    then = snapshot_at(state, point)
    for applied in reversed(then.applied):
        earlier = snapshot_at(state, applied.checkpoint.seq - 1).conversation
        is_same_pause = (
            earlier.turn is None and earlier.undo_points is then.conversation.undo_points
        )
        if not (is_same_pause and applied.call and applied.call.name == "UserPromptSubmit hook"):
            break
        point = applied.checkpoint.seq - 1
    return point


def way_between(current: Chain[Applied], target: Chain[Applied]) -> tuple[list[Applied], ...]:
    """Return the checkpoints to reverse, newest first, and those to apply after that."""
    shared = current.shared_with(target)
    return (current.since(shared) or [])[::-1], target.since(shared) or []


def known_files(state: State, seq: int | None = None) -> tuple[str, list[FileRecord]] | None:
    """Return the manifest and later records that describe the workspace at `seq`, or now."""
    checkpoints = list(state.files.checkpoints)
    records: list[FileRecord] = []
    if seq is not None:
        earlier = [checkpoint for checkpoint in checkpoints if checkpoint.seq <= seq]
        later = checkpoints[len(earlier) : len(earlier) + 1]
        # A turn's first call finds what the user had done before the prompt.
        if later and (not earlier or _opens_turn_after(state, seq, later[0])):
            earlier += later
        elif later and later[0].seq == seq + 1:
            # Only the rollback's own event records what it overwrote.
            records += (change.reversed() for change in later[0].changes)
        checkpoints = earlier
    for checkpoint in reversed(checkpoints):
        if checkpoint.manifest:
            return checkpoint.manifest, records[::-1]
        records += checkpoint.records[::-1]
    return None


def commit_at(state: State, seq: int) -> str | None:
    """Return git's HEAD commit for the files that `known_files` gives at that point."""
    found = None
    for checkpoint in state.files.checkpoints:
        if checkpoint.seq > seq:
            if not found or _opens_turn_after(state, seq, checkpoint):
                found = checkpoint
            break
        found = checkpoint
    return found.git.commit if found else None


def _opens_turn_after(state: State, seq: int, checkpoint: ev.Checkpoint) -> bool:
    before, after, then = (
        snapshot_at(state, point).conversation for point in (seq, seq + 1, checkpoint.seq)
    )
    began = before.turn is None and after.turn is not None
    in_that_turn = then.turn is not None and then.prompts is after.prompts
    return checkpoint.call_id is None and began and in_that_turn


class Node(Struct):
    """One action of the user's, and the actions that followed it on each branch."""

    mark: UndoPoint
    turn: int
    end: int  # The point just after it.
    is_current: bool
    children: "list[Node]"


def tree(state: State) -> list[Node]:
    """Return the user's actions on all branches, as a tree."""
    roots: list[Node] = []
    nodes: dict[int, Node] = {}
    current = {mark.seq for mark in state.conversation.undo_points}
    unfinished = None
    for snapshot in state.past:
        conversation = snapshot.conversation
        if conversation.undo_points and (mark := conversation.undo_points.last).seq not in nodes:
            node = Node(mark, len(conversation.prompts), snapshot.seq, mark.seq in current, [])
            before = conversation.undo_points.before
            (nodes[before.last.seq].children if before else roots).append(node)
            nodes[mark.seq] = unfinished = node
        if unfinished:
            unfinished.end = snapshot.seq
            unfinished = unfinished if conversation.turn else None
    return roots


def finish_of(state: State, applied: Applied) -> int:
    """Return the point just after the call that made a checkpoint."""
    seq = applied.checkpoint.seq
    later: Iterator[Snapshot] = dropwhile(lambda snapshot: snapshot.seq < seq, state.past)
    return next((snapshot.seq for snapshot in later if not snapshot.conversation.running), seq)
