"""Running a recording's commands and patches again, through today's tools, in a temporary folder.

Each call starts from the files that it had at the time.
"""

import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from refold.events import types as ev
from refold.events.blobs import BlobStore
from refold.events.errors import RefoldError
from refold.events.files import some_paths
from refold.events.history import Result, Step
from refold.events.home import Home
from refold.events.journal import Journal
from refold.events.state import State
from refold.events.values import ToolCall, Usage
from refold.runtime import opening
from refold.runtime.checkpointer import Checkpointer
from refold.runtime.keys import Keys
from refold.runtime.replay.diffs import diff_text
from refold.runtime.replay.mirror import Mirror
from refold.runtime.replay.recording import Recording
from refold.runtime.replay.relocation import Relocation
from refold.runtime.replay.report import OnCall, Report
from refold.runtime.scratch import Scratch, open_scratch
from refold.runtime.settings import load
from refold.runtime.tools.command import EXEC_COMMAND
from refold.runtime.tools.patch import APPLY_PATCH
from refold.runtime.tools.runner import ToolRunner
from refold.runtime.tools.tool import Bench
from refold.sandbox.git_calls import is_plain_git_write

_RUN_AGAIN = (EXEC_COMMAND.spec.name, APPLY_PATCH.spec.name)
_CALLS_GIT = re.compile(r"(?<![\w.-])git\s")
# A replay can change a file twice within a second, and Python would then run the older bytecode.
_NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}
_Moves = ev.SessionStarted | ev.SessionResumed | ev.Forked | ev.Imported


async def rerun(
    recording: Recording,
    blobs: BlobStore,
    report: Report,
    home: Home,
    workspace: Path,
    links: Iterable[str],
    on_call: OnCall,
) -> None:
    """Add what differs to `report`. `links` are lent from `workspace`, which is only read."""
    with tempfile.TemporaryDirectory(prefix="refold-replay-") as folder:
        own = Home(Path(folder))
        hidden = Home(home.folder)  # Commands must not see the user's, but the files are ours.
        hidden.blobs = own.blobs
        async with open_scratch(hidden, workspace, os.environ | _NO_BYTECODE, links) as scratch:
            with closing(Journal(own.new_log_path(), own.blobs, scratch.secrets)) as journal:
                bench = _bench(journal, own, scratch, Keys(os.environ, workspace))
                with closing(bench.checkpoints):
                    await _Rerun(recording, blobs, report, scratch, bench).run(on_call)


def _bench(journal: Journal, home: Home, scratch: Scratch, keys: Keys) -> Bench:
    """With default settings: the user's may allow more than someone else's commands should get."""
    checkpoints = Checkpointer(journal, home, scratch.folder, lambda what: None)
    settings = load(home.folder, {})
    return Bench(journal, home, scratch.folder, scratch._sandbox, checkpoints, settings, keys)


class _Rerun:
    def __init__(
        self, recording: Recording, blobs: BlobStore, report: Report, scratch: Scratch, bench: Bench
    ) -> None:
        self._recording, self._report = recording, report
        self._scratch, self._bench = scratch, bench
        workspaces = (event.workspace for event in recording.events if isinstance(event, _Moves))
        self._relocation = Relocation(workspaces, scratch.folder)
        self._mirror = Mirror(scratch, self._relocation, blobs, bench.home.blobs)
        self._skipped: dict[str, list[int]] = defaultdict(list)
        self._by_others: set[str] = set()
        self._calls = 0

    async def run(self, on_call: OnCall) -> None:
        held: list[ev.Checkpoint] = []  # From the running call's first change on.
        for before, event, after in self._recording.steps():
            if after.files.checkpoints is not before.files.checkpoints:
                checkpoint = after.files.checkpoints.last
                if held or (checkpoint.call_id and not after.hook):
                    held.append(checkpoint)
                else:
                    self._follow([checkpoint])
            if isinstance(event, ev.ToolFinished):
                if self._can_run_again(before, event):
                    await self._compare_call(before, after, held, on_call)
                self._follow(held)
                held = []
        self._report.calls = self._calls
        self._add_notes()

    def _follow(self, checkpoints: Iterable[ev.Checkpoint]) -> None:
        for checkpoint in checkpoints:
            self._mirror.follow(checkpoint)
            if checkpoint.call_id is None:
                self._by_others.update(change.path for change in checkpoint.changes)

    def _can_run_again(self, state: State, finished: ev.ToolFinished) -> bool:
        running = state.conversation.running
        if self._recording.in_gap(finished.seq):
            return False
        if not running or running.started.tool not in _RUN_AGAIN:
            return False
        confinement = running.started.confinement
        if finished.outcome not in ("ok", "failed"):
            reason = "they did not run to their end"
        elif confinement and (confinement.network or _had_another_sandbox(state, confinement.mode)):
            reason = "they had the network, or another sandbox"
        elif is_plain_git_write(running.started.command or ""):
            reason = "they change git's history, which the log does not hold"
        else:
            return True
        self._skipped[reason].append(finished.seq)
        return False

    async def _compare_call(
        self, before: State, after: State, checkpoints: Sequence[ev.Checkpoint], on_call: OnCall
    ) -> None:
        step, running = before.conversation.step, before.conversation.running
        assert step and running
        started, recorded = running.started, _last_result(after)
        seq, name = recorded.finished.seq, " ".join((started.command or started.tool).split())[:200]
        on_call(seq, name)
        await self._mirror.catch_up()
        call = _as_it_ran(step.open_calls[0], started)
        result, changed = await self._perform(before, call, recorded)

        for checkpoint in checkpoints:
            if checkpoint.call_id:
                self._mirror.follow(checkpoint)
                changed += (change.path for change in checkpoint.changes)
        patches = self._mirror.differences(changed)
        then, now = _ending(recorded.finished), _ending(result.finished)
        printed = [self._printed(recorded), self._printed(result)]
        if (then != now or patches or printed[0] != printed[1]) and self._lacked_git(started):
            self._skipped["they need .git, which `--link .git` lends as it is today"].append(seq)
            return
        self._calls += 1
        if then != now:
            summary = f"`{name}` ended with {then}, and today with {now}"
            old, new = (
                self._relocation.restored(f"{r.text}\n".encode()) for r in (recorded, result)
            )
            self._report.add("result", seq, summary, lambda: diff_text(old, new))
        elif printed[0] != printed[1]:
            self._report.add("output", seq, f"`{name}`", lambda: diff_text(printed[0], printed[1]))
        if patches:
            summary = f"after `{name}`: {some_paths(patches)}"
            patch = b"".join(patches.values()).decode(errors="replace")
            # Unlike the log, the store keeps files as they were, keys and all.
            self._report.add("files", seq, summary, lambda: self._scratch.secrets.mask(patch))

    async def _perform(
        self, state: State, call: ToolCall, recorded: Result
    ) -> tuple[Result, list[str]]:
        """The call's result today, and the paths that it changed."""
        bench, journal = self._bench, self._bench.journal
        if not journal.started:
            journal.append(opening.first_event(journal.path.stem, bench.workspace, state.model))
        await bench.checkpoints.before()
        # A patch is refused if it would delete what others changed. Catching up is no such change.
        refused = recorded.finished.outcome == "failed"
        bench.checkpoints.unseen = set(self._by_others) if refused else set()
        known = journal.state.files.checkpoints
        call = self._relocation.moved_call(call)
        journal.append(ev.ModelReplied(parts=(call,), stop="end", usage=Usage(), cost=0.0))
        await ToolRunner(bench).run(call)
        result = _last_result(journal.state)
        if result.finished.outcome == "refused":
            raise RefoldError(result.finished.note.removeprefix("Error: "))
        added = journal.state.files.checkpoints.since(known) or ()
        return result, [change.path for checkpoint in added for change in checkpoint.changes]

    def _printed(self, result: Result) -> bytes:
        return self._relocation.restored((result.printed.head + result.printed.tail).encode())

    def _lacked_git(self, started: ev.ToolStarted) -> bool:
        had_git = started.confinement is not None and started.confinement.git != "none"
        has_git = os.path.lexists(self._scratch.folder / ".git")
        return had_git and not has_git and bool(_CALLS_GIT.search(started.command or ""))

    def _add_notes(self) -> None:
        notes = self._report.notes
        for reason, seqs in self._skipped.items():
            events = ", ".join(map(str, seqs[:10])) + ", …" * (len(seqs) > 10)
            notes.append(f"Calls taken from the recording, since {reason}: event {events}.")
        if self._mirror.lacking:
            notes.append(
                f"Not in the log, so not in the temporary folder: "
                f"{some_paths(self._mirror.lacking, 12)}. `--link PATH` lends one, read-only."
            )
        notes += self._scratch.warnings()


def _had_another_sandbox(state: State, mode: str) -> bool:
    """Commands that ran side by side were read-only too, but would do the same in any sandbox."""
    access = state.authority.access
    if mode == "read-only" and access:
        return access.sandbox == "read-only" or access.permission == "plan"
    return mode != "workspace-write"


def _as_it_ran(call: ToolCall, started: ev.ToolStarted) -> ToolCall:
    """The user or a hook may have put another command in the place of the model's."""
    if started.command is not None:
        with suppress(ValueError, TypeError):
            given = json.loads(call.arguments) | {"cmd": started.command}
            return ToolCall(call.id, call.name, json.dumps(given, ensure_ascii=False))
    return call


def _last_result(state: State) -> Result:
    step = state.conversation.step or state.conversation.history.last
    assert isinstance(step, Step)
    return step.results[-1]


def _ending(finished: ev.ToolFinished) -> str:
    if finished.exit_code is None or finished.outcome == "timed_out":
        return f"the outcome {finished.outcome!r}"
    return f"exit code {finished.exit_code}"
