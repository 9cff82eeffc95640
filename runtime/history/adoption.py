"""Merge the result of a `compare` run into the session that the run was forked from."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.chain import Chain
from refold.events.errors import RefoldError, StorageError, UsageError
from refold.events.files import FileChange, Uncovered, some_paths
from refold.events.log.journal import Journal
from refold.events.log.reader import LogReader
from refold.events.state import Applied, State, snapshot_at
from refold.events.store.home import Home
from refold.runtime.history.merge_back import Work, merge_into, work_of
from refold.runtime.history.rollback import check_folder
from refold.sandbox.checkpoints.restore import Conflict
from refold.sandbox.files.transaction import finish_write, write_changes

_NOTE = (
    "The user gave this prompt to another model, and adopted its work{}: {!r}\n"
    "These files changed. Read them again before you rely on them: {}"
)


class AdoptionCandidate(Struct, frozen=True):
    state: State  # The state of the run's session.
    forked: ev.Forked
    prompt: str

    @property
    def at(self) -> int:
        return self.forked.seq - 1


class Adoption(Struct, frozen=True, kw_only=True):
    run: str
    model: str
    changes: tuple[FileChange, ...]
    conflicts: tuple[Conflict, ...]  # If there are any, nothing is written.
    replaced: bool  # Whether earlier work on the same prompt is reverted.
    left_out: tuple[Uncovered, ...]


def fork_in(log: Path) -> tuple[State, ev.Forked]:
    """Return a run's state and the event that forked it."""
    forks: list[ev.Forked] = []

    def note(event: ev.Event) -> None:
        if isinstance(event, ev.Forked):
            forks.append(event)

    state = LogReader(log, on_event=note).state()
    if not forks or forks[-1].session != state.session:
        raise UsageError(f"session {log.stem} is not a run of `refold compare`")
    return state, forks[-1]


def offer_of(log: Path, home: Home, parent: Path) -> AdoptionCandidate:
    """Read a run, and check that it is a finished fork of `parent`."""
    state, forked = fork_in(log)
    if not home.keeps(log) or forked.parent != parent.stem:
        raise UsageError(f"session {log.stem} is not a run that was forked from {parent.stem}")
    prompts = [prompt for prompt in state.conversation.prompts if prompt.seq > forked.seq]
    if state.conversation.turn or not prompts:
        raise UsageError(f"the run {log.stem} has not finished")
    return AdoptionCandidate(state, forked, prompts[0].text)


def plan(journal: Journal, workspace: Path, offer: AdoptionCandidate) -> Adoption:
    """Plan to merge the run's work, and to revert any earlier work on the same prompt."""
    state, blobs = journal.state, journal.blobs
    check_folder(journal, workspace)
    if offer.at > journal.seq:
        raise RefoldError(f"session {state.session} no longer has event {offer.at}")
    earlier_answers = Chain[Applied]().extended(_answers_to(offer, state))
    earlier = work_of(
        replace(state, files=replace(state.files, applied=earlier_answers)), workspace, blobs
    )
    paths = {change.path for change in earlier.changes}
    back = [
        c.reversed()
        for a in reversed(earlier_answers)
        for c in a.checkpoint.changes
        if c.path in paths
    ]
    work = work_of(offer.state, workspace, blobs, since=offer.forked.seq)
    by_products = earlier.by_products - {change.path for change in work.proper} | work.by_products
    merged = merge_into(workspace, Work((*back, *work.changes), by_products), blobs)
    return Adoption(
        run=offer.state.session,
        model=offer.state.model.name,
        changes=() if merged.conflicts else merged.changes,
        conflicts=merged.conflicts,
        replaced=bool(back),
        left_out=work.left_out,
    )


def carry_out(
    journal: Journal, workspace: Path, offer: AdoptionCandidate, planned: Adoption
) -> None:
    """Log the planned changes, then write them."""
    instead = " in place of the earlier work on it" if planned.replaced else ""
    started = ev.AdoptionStarted(
        run=planned.run,
        model=offer.state.model,
        at=offer.at,
        prompt=offer.prompt,
        changes=planned.changes,
        note=_NOTE.format(instead, offer.prompt[:500], some_paths(c.path for c in planned.changes)),
    )
    write(journal, workspace, started)


def write(journal: Journal, workspace: Path, event: ev.AdoptionStarted) -> None:
    """Log an adoption or a merge, then write its changes."""
    started = journal.append(event)
    journal.sync()
    try:
        write_changes(workspace, started.changes, journal.blobs, through_links=False)
    except StorageError:
        raise
    except RefoldError:
        _done(journal, started, ())
        raise
    _done(journal, started, started.changes)


def finish(journal: Journal, workspace: Path, started: ev.AdoptionStarted) -> None:
    """Finish an adoption after a crash. Paths that changed in the meantime are skipped."""
    left = set(finish_write(workspace, started.changes, journal.blobs, through_links=False))
    _done(journal, started, tuple(c for c in started.changes if c.path not in left))


def _done(journal: Journal, started: ev.AdoptionStarted, written: tuple[FileChange, ...]) -> None:
    call_id, git = started.as_call.call_id, journal.state.files.git
    journal.append(ev.Checkpoint(cause="exact", call_id=call_id, changes=written, git=git))
    journal.sync()


def _answers_to(offer: AdoptionCandidate, state: State) -> list[Applied]:
    """Return the changes that the original turn or an earlier adoption made for this prompt."""
    before = snapshot_at(state, offer.at).conversation.prompts
    return [
        applied
        for applied in state.files.applied
        if len(applied.prompts) == len(before) + 1
        and (applied.prompts.before is before or not before)
        and applied.prompts.last.text == offer.prompt
        and not applied.checkpoint.may_be_the_users
    ]
