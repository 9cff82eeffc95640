"""Computes the next state from a state and an event. It uses no clock, disk or randomness.

`reduce` is the only place where state changes, and it has two halves. `reduce_session`, here,
updates what applies to the whole log, such as money spent. `reduce_branch`, in conversation.py,
updates what belongs to one branch, and so is replaced by a rollback.
"""

import msgspec
from msgspec.structs import replace

from refold.events import FORMAT
from refold.events import types as ev
from refold.events.chain import Chain
from refold.events.conversation import (
    cut_short,
    fixed_tokens,
    open_step,
    reduce_branch,
    running_call,
    with_note,
)
from refold.events.errors import IllegalEvent
from refold.events.state import (
    Applied,
    Authority,
    Budget,
    Conversation,
    Files,
    JobState,
    Snapshot,
    Spent,
    State,
    snapshot_at,
)
from refold.events.values import Model, ToolCall

_MANIFEST_PARTS_MAX = 200  # Each one costs time in proportion to the checkpoints before it.


def reduce(state: State | None, event: ev.Event) -> State:
    if state is None:
        state = _start(event)
    elif isinstance(event, ev.ModelDelta):
        return state  # A reply changes the state only once it is complete.
    else:
        state = reduce_session(state, event)
    snapshot = Snapshot(event.seq, reduce_branch(state, event), state.files.applied)
    return replace(state, conversation=snapshot.conversation, past=state.past.then(snapshot))


def reduce_session(state: State, event: ev.Event) -> State:
    """Update the state that belongs to the whole log, and switch between branches."""
    match event:
        case ev.ModelRequested() | ev.ToolStarted() | ev.ToolFinished():
            return state  # Most events end here. Trying every case would double the time.
        case ev.ModelReplied() | ev.TaskStepped() | ev.ServiceCharged():
            return replace(state, spent=_spend(state.spent, event))
        case ev.AdoptionStarted():
            if not 1 <= event.at < event.seq:
                raise IllegalEvent(f"there is no event {event.at} to have begun at")
            return replace(state, adoption=event)
        case ev.Checkpoint() if event.completes is not None:
            return _complete_manifest(state, event)
        case ev.Checkpoint(cause="exact") if state.adoption:
            return _adopt(state, state.adoption, event)
        case ev.Checkpoint():
            return replace(state, files=_checkpoint(state, event))
        case ev.UserMessage() | ev.Compacted() | ev.Excluded():
            return replace(state, redo=Chain())
        case ev.ModelFailed():
            window = min(state.window, event.window or state.window)
            return replace(state, spent=_spend(state.spent, event), window=window)
        case ev.SessionResumed():
            return replace(state, workspace=event.workspace, too_new=_too_new(event, state))
        case ev.ModelSwitched():
            return replace(state, model=event.model, window=event.model.window)
        case ev.AccessSet() | ev.ApprovalDecided() | ev.GrantRevoked():
            return replace(state, authority=_authorise(state.authority, event))
        case ev.ToolsChanged():
            return replace(state, tools=event.tools, tools_seq=event.seq)
        case ev.JobStarted():
            conversation = state.conversation
            step, running = open_step(conversation, event.call_id), running_call(conversation)
            call, prompts = step.open_calls[0], conversation.prompts
            job = JobState(event.job, call, running.started, step.model, prompts)
            return replace(state, jobs=(*state.jobs, job), last_job=job.id)
        case ev.JobEnded():
            return replace(state, jobs=tuple(job for job in state.jobs if job.id != event.job))
        case ev.HookStarted():
            return replace(state, hook=event)
        case ev.HookFinished():
            return replace(state, hook=None)
        case ev.SessionNamed():
            return replace(state, name=event.name)
        case ev.UntilSet():
            return replace(state, authority=replace(state.authority, until=event.command))
        case ev.CompactionSet():
            return replace(state, compact_at=event.at)
        case ev.BudgetSet():
            return replace(state, budget=_budget(state, event))
        case ev.RollbackStarted():
            if not 1 <= event.to < event.seq:
                raise IllegalEvent(f"there is no event {event.to} to roll back to")
            return replace(state, rollback=event)
        case ev.RolledBack():
            return _roll_back(state, event)
        case ev.RollbackFailed():
            return replace(state, rollback=None)
        case ev.Forked():
            # A fork does not inherit its parent's spending.
            return replace(_become_own(state, event, event.trusted), spent=Spent(), parent="")
        case ev.Imported():
            return replace(_become_own(state, event, trusted=False), parent=event.parent)
        case ev.Salvaged():
            if not event.trusted:
                state = replace(state, authority=Authority(), own_since=event.seq)
            return replace(state, session=event.session)
        case ev.Unknown():
            return replace(state, too_new=f"line {event.seq} is an unknown {event.name!r} event")
        case ev.SessionStarted():
            raise IllegalEvent("the session has already started")
    return state


def _start(event: ev.Event) -> State:
    if not isinstance(event, ev.SessionStarted):
        raise IllegalEvent("a log begins with session_started")
    state = State(
        session=event.session,
        workspace=event.workspace,
        first_workspace=event.workspace,
        model=event.model,
        window=event.model.window,
        instructions=event.instructions,
        tools=event.tools,
        conversation=Conversation(),
        authority=Authority(event.access),
        parent=event.parent,
    )
    conversation = replace(state.conversation, tokens=fixed_tokens(state))
    return replace(state, conversation=conversation, too_new=_too_new(event, state))


def _authorise(
    authority: Authority, event: ev.AccessSet | ev.ApprovalDecided | ev.GrantRevoked
) -> Authority:
    match event:
        case ev.AccessSet():
            if authority.access and authority.access.permission != "plan":
                authority = replace(authority, before_plan=authority.access.permission)
            return replace(authority, access=event.access)
        case ev.ApprovalDecided():
            return replace(authority, grants=tuple(dict.fromkeys(authority.grants + event.granted)))
        case ev.GrantRevoked():
            return replace(authority, grants=tuple(g for g in authority.grants if g != event.rule))


def _checkpoint(state: State, event: ev.Checkpoint) -> Files:
    files = state.files
    applied = files.applied
    if event.call_id is not None:
        applied = applied.then(Applied(event, files.git, state.session, *_author(state, event)))
    return Files(applied, files.checkpoints.then(event))


def _complete_manifest(state: State, event: ev.Checkpoint) -> State:
    """Put a fuller manifest in the place of a partial one, as if it had been logged there."""
    if state.manifest_parts >= _MANIFEST_PARTS_MAX:
        raise IllegalEvent(f"it has over {_MANIFEST_PARTS_MAX} parts of manifests")
    files, later = state.files, []
    earlier = files.checkpoints
    while earlier and not earlier.last.manifest:
        later.append(earlier.last)
        earlier = earlier.before
    if not (earlier and earlier.last.seq == event.completes and event.manifest):
        raise IllegalEvent(f"event {event.completes} is not the latest manifest")
    fuller = replace(earlier.last, manifest=event.manifest, uncovered=event.uncovered)
    checkpoints = earlier.before.then(fuller).extended(reversed(later))
    if event.covered:
        found = ev.Checkpoint(
            seq=event.seq,
            ts=event.ts,
            cause="outside",
            completes=event.completes,
            covered=event.covered,
            git=files.git,
        )
        checkpoints = checkpoints.then(found)
    files = Files(files.applied, checkpoints)
    return replace(state, files=files, manifest_parts=state.manifest_parts + 1)


def _author(state: State, event: ev.Checkpoint) -> tuple[Chain[ev.UserMessage], Model, ToolCall]:
    """Return what made a checkpoint's changes: a hook, a background job or the open call."""
    prompts = state.conversation.prompts
    if state.hook and (hook := state.hook.as_call).call_id == event.call_id:
        arguments = msgspec.json.encode({"cmd": hook.command}).decode()
        return prompts, state.model, ToolCall(hook.call_id, hook.tool, arguments)
    for job in reversed(state.jobs):
        if job.id == event.job:
            return job.prompts, job.model, job.call
        if event.cause == "uncertain" and job.call.id == event.call_id:
            return prompts, state.model, job.call
    step = open_step(state.conversation, event.call_id or "")
    return prompts, step.model, step.open_calls[0]


def _adopt(state: State, started: ev.AdoptionStarted, written: ev.Checkpoint) -> State:
    """Record another session's work as the answer to a prompt of this one, for undo and blame."""
    if not written.changes:
        return replace(state, adoption=None)
    prompt = ev.UserMessage(seq=started.seq, ts=started.ts, text=started.prompt)
    prompts = snapshot_at(state, started.at).conversation.prompts.then(prompt)
    return _add_undoable(replace(state, adoption=None), started, written, prompts, started.model)


def _add_undoable(
    state: State,
    started: ev.AdoptionStarted | ev.RollbackStarted,
    written: ev.Checkpoint,
    prompts: Chain[ev.UserMessage],
    model: Model,
) -> State:
    """Make an adoption or a revert a step of the branch, which `undo` takes back."""
    files, undo_points = state.files, state.conversation.undo_points.then(started)
    call = ToolCall(started.as_call.call_id, started.as_call.tool, "{}")
    reverted = started.reverted if isinstance(started, ev.RollbackStarted) else None
    applied = Applied(written, files.git, state.session, prompts, model, call, reverted)
    return replace(
        state,
        conversation=with_note(replace(state.conversation, undo_points=undo_points), started.note),
        files=Files(files.applied.then(applied), files.checkpoints.then(written)),
        redo=Chain(),
    )


def _roll_back(state: State, event: ev.RolledBack) -> State:
    plan = state.rollback
    if plan is None:
        raise IllegalEvent("no rollback was started")
    if plan.move == "redo" and not state.redo:
        raise IllegalEvent("there is nothing to redo")
    target, conversation, files = snapshot_at(state, plan.to), state.conversation, state.files
    if plan.scope == "files":  # The tasks' changes may be gone, so no task counts as done.
        conversation = replace(conversation, team=None)
    else:
        conversation = target.conversation
        if plan.move != "redo":
            conversation = cut_short(replace(conversation, queued=()), "branched")
    state = replace(state, conversation=conversation, rollback=None)
    written = plan.as_checkpoint(event, files.git)
    if plan.reverted:
        return _add_undoable(state, plan, written, Chain(), state.model)
    has_written = written.paths or written.git_changes
    files = Files(
        applied=files.applied if plan.scope == "conversation" else target.applied,
        checkpoints=files.checkpoints.then(written) if has_written else files.checkpoints,
    )
    done = replace(plan, changes=written.changes, git_changes=written.git_changes)
    redo = state.redo.before if plan.move == "redo" else state.redo.then(done)
    return replace(state, conversation=with_note(conversation, plan.note), files=files, redo=redo)


def _become_own(state: State, event: ev.Forked | ev.Imported, trusted: bool) -> State:
    """Turn a copied log into a new session, and drop the work that was in progress."""
    return replace(
        state,
        session=event.session,
        workspace=event.workspace,
        conversation=with_note(cut_short(state.conversation, "branched"), event.note),
        authority=state.authority if trusted else Authority(),
        own_since=state.own_since if trusted else event.seq,
        hook=None,
        adoption=None,
        rollback=None,
        redo=Chain(),
        budget=Budget(),
    )


def _too_new(event: ev.SessionStarted | ev.SessionResumed, state: State) -> str | None:
    if event.format > FORMAT:
        return f"refold {event.version} wrote it in format {event.format}"
    return state.too_new


def _budget(state: State, event: ev.BudgetSet) -> Budget:
    if event.max_steps is None and event.max_cost is None:
        return Budget()
    spent, budget = state.spent, state.budget
    return Budget(
        steps=budget.steps if event.max_steps is None else spent.steps + event.max_steps,
        cost=budget.cost if event.max_cost is None else spent.cost + event.max_cost,
        unpriced=budget.unpriced if event.max_cost is None else spent.unpriced,
    )


def _spend(
    spent: Spent, event: ev.ModelReplied | ev.ModelFailed | ev.TaskStepped | ev.ServiceCharged
) -> Spent:
    is_step = not event.failed if type(event) is ev.TaskStepped else type(event) is ev.ModelReplied
    return Spent(
        steps=spent.steps + is_step,
        usage=spent.usage + event.usage,
        cost=spent.cost + (event.cost or 0.0),
        unpriced=spent.unpriced + 1 if event.cost is None else spent.unpriced,
    )
