"""Run a recording's commands and patches again with the current tools, in a temporary copy.

Each call starts from the files that it had when it was recorded.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.access import Access
from refold.events.errors import RefoldError
from refold.events.files import some_paths
from refold.events.history import ToolResult
from refold.events.log.journal import Journal
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.store.home import Home
from refold.events.values import ToolCall, Usage
from refold.runtime.checkpointer import Checkpointer
from refold.runtime.config.settings import load
from refold.runtime.history import log
from refold.runtime.history.replay.diffs import diff_text
from refold.runtime.history.replay.mirror import Mirror
from refold.runtime.history.replay.recorded_calls import RecordedCall, last_result, recorded_calls
from refold.runtime.history.replay.recording import Recording
from refold.runtime.history.replay.report import OnCall, ReplayReport
from refold.runtime.history.scratch_copy import ScratchCopy, open_scratch
from refold.runtime.history.whole_manifest import with_whole_manifest
from refold.runtime.permissions.gate import Gate
from refold.runtime.permissions.questions import Decision, Question
from refold.runtime.project.project import Project
from refold.runtime.tools import TOOLS
from refold.runtime.tools.jobs import Jobs
from refold.runtime.tools.runner import ToolRunner
from refold.runtime.tools.tool import ToolContext
from refold.sandbox.copies.lease import leased_folder
from refold.sandbox.copies.path_mapper import PathMapper
from refold.sandbox.shell.git_calls import is_plain_git_write

_CALLS_GIT = re.compile(r"(?<![\w.-])git\s")
# A replay can change a file twice within a second, and Python would then run the older bytecode.
_NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}
_LEAST_WAIT_MS, _SLOWER_AT_MOST = 60_000, 10


async def rerun(
    recording: Recording,
    blobs: BlobStore,
    report: ReplayReport,
    home: Home,
    workspace: Path,
    links: Iterable[str],
    on_call: OnCall,
) -> None:
    """Add the differences to `report`. `links` are read-only links into `workspace`."""
    last = recording.last_state()
    if blobs.folder == home.blobs.folder:  # The rest would be stored there, and not in an export.
        last = with_whole_manifest(last, home, workspace)
    always_hidden = Project.load(home, workspace, os.environ).always_hidden
    name, environment = f"replay-{os.urandom(6).hex()}", os.environ | _NO_BYTECODE
    async with leased_folder(home.folder, name, workspace, workspace) as lease:
        own = Home(lease.layout.folder)  # The replay's log and blobs stay out of the user's home.
        # The commands may be someone else's, and later sessions run code from the project's caches.
        async with open_scratch(
            home, workspace, environment, links, blobs=own.blobs, keep_caches=False
        ) as scratch:
            with closing(Journal(own.new_log_path(), own.blobs, scratch.secrets)) as journal:
                context = _context(journal, own, scratch)
                with closing(context.checkpoints):
                    await _Rerun(
                        recording, blobs, report, scratch, context, workspace, always_hidden
                    ).run(last, on_call)


def _context(journal: Journal, home: Home, scratch: ScratchCopy) -> ToolContext:
    """Build a tool context with default settings, since the commands may be someone else's."""
    folder = scratch.copy.folder
    settings, sandbox = load(home.folder, {}), scratch.sandbox
    checkpoints = Checkpointer(journal, home, folder, lambda what: None, settings.values)
    gate = Gate(journal, folder, settings, checkpoints, sandbox, _approve, lambda *saved: None)
    jobs = Jobs(journal, checkpoints)
    return ToolContext(journal, home, folder, sandbox, checkpoints, gate, jobs)


async def _approve(question: Question) -> Decision:
    """Allow commands and patches, which can only change the copy. Deny everything else."""
    return Decision(allowed=question.kind in ("command", "patch"))


class _Rerun:
    def __init__(
        self,
        recording: Recording,
        blobs: BlobStore,
        report: ReplayReport,
        scratch: ScratchCopy,
        context: ToolContext,
        original: Path,
        always_hidden: tuple[str, ...],
    ) -> None:
        self._original, self._always_hidden = original, always_hidden
        self._recording, self._report = recording, report
        self._scratch, self._context = scratch, context
        self._mirror = Mirror(scratch, recording, blobs)
        self._paths = self._mirror.paths
        self._skipped: dict[str, list[int]] = defaultdict(list)
        self._by_others: set[str] = set()
        self._calls = 0
        rewrites = (e for e in recording.events if isinstance(e, ev.Purged | ev.Exported))
        self._masked_until = max((event.seq for event in rewrites if event.redactions), default=0)

    async def run(self, last: State, on_call: OnCall) -> None:
        for item in recorded_calls(self._recording, last):
            if isinstance(item, ev.Checkpoint):
                self._follow(item)
                continue
            if not self._recording.in_gap(item.finished.seq):
                if reason := self._skip_reason(item):
                    self._skipped[reason].append(item.finished.seq)
                else:
                    await self._compare(item, on_call)
            for checkpoint in item.checkpoints:
                self._follow(checkpoint)
        self._report.calls = self._calls
        self._add_notes()

    def _follow(self, checkpoint: ev.Checkpoint) -> None:
        self._mirror.follow(checkpoint)
        if checkpoint.cause in ("outside", "uncertain"):
            found = checkpoint.covered if checkpoint.completes else checkpoint.changes
            self._by_others.update(each.path for each in found)

    def _skip_reason(self, attempt: RecordedCall) -> str:
        """Return why a call cannot be run again, or an empty string if it can."""
        if attempt.finished.outcome == "running":
            return "they went on as jobs, beside other calls or with input"
        if attempt.finished.outcome not in ("ok", "failed"):
            return "they did not run to their end"
        if _had_other_access(attempt):
            return "they had the network, or another sandbox"
        if is_plain_git_write(attempt.started.command or ""):
            return "they change git's history, which the log does not hold"
        if self._scratch.secrets.mask_in(_as_it_ran(attempt).arguments):
            return "a secret in them was masked"
        return ""

    def _ignore_reason(self, attempt: RecordedCall) -> str:
        """Return why a difference in this call would be meaningless, or an empty string."""
        started, access = attempt.started, attempt.state.authority.access
        had_git = started.confinement is not None and started.confinement.git != "none"
        has_git = os.path.lexists(self._scratch.copy.folder / ".git")
        if had_git and not has_git and _CALLS_GIT.search(started.command or ""):
            return "they need .git, which `--link .git` provides as it is today"
        if attempt.finished.seq < self._masked_until and "***" in attempt.call.arguments:
            return "a secret in them was masked"  # A short mask is only stars.
        if attempt.beside_a_job:
            return "they differ without the background job that ran beside them"
        if started.command and access and access.writable:
            return "they differ without the other folders that they could write"
        return ""

    async def _compare(self, attempt: RecordedCall, on_call: OnCall) -> None:
        started, recorded = attempt.started, attempt.results
        seq, name = attempt.finished.seq, " ".join((started.command or started.tool).split())[:200]
        on_call(seq, name)
        await self._mirror.sync()
        result, changed = await self._perform(attempt)

        for checkpoint in filter(attempt.caused, attempt.checkpoints):
            self._mirror.follow(checkpoint)
            if checkpoint.cause not in ("uncertain", "shared"):  # That may be the user's own edit.
                changed += (change.path for change in checkpoint.changes)
        patches = self._mirror.differences(changed)
        then, now = _ending(attempt.finished), _ending(result.finished)
        printed_then, printed_now = self._printed(recorded), self._printed([result])
        if printed_then != printed_now:  # The recording may have had other secrets, or no masks.
            mask = self._context.journal.masker.mask
            printed_then = os.fsencode(mask(os.fsdecode(printed_then)))
        differs = then != now or patches or printed_then != printed_now
        if differs and (why := self._ignore_reason(attempt)):
            self._skipped[why].append(seq)
            return
        self._calls += 1
        if then != now:
            summary = f"`{name}` ended with {then}, and today with {now}"
            old, new = (
                os.fsencode(self._paths.to_project("".join(f"{r.text}\n" for r in each)))
                for each in (recorded, [result])
            )
            self._report.add("result", seq, summary, lambda: diff_text(old, new))
        elif printed_then != printed_now:
            self._report.add(
                "output", seq, f"`{name}`", lambda: diff_text(printed_then, printed_now)
            )
        if patches:
            summary = f"after `{name}`: {some_paths(patches)}"
            patch = b"".join(patches.values()).decode(errors="replace")
            # Stored files are not masked, so they may hold keys.
            self._report.add("files", seq, summary, lambda: self._scratch.secrets.mask(patch))

    async def _perform(self, attempt: RecordedCall) -> tuple[ToolResult, list[str]]:
        """Run a call, and return its result and the paths that it changed."""
        context, journal = self._context, self._context.journal
        if not journal.started:
            model = attempt.state.model
            journal.append(log.first_event(journal.path.stem, context.workspace, model))
        harness = (attempt.state.authority.access or Access()).harness
        access = Access(hidden=self._hidden(attempt), harness=harness)
        journal.append(ev.ShellChanged(shell=attempt.state.conversation.shell))
        if _is_read_only_subagent(attempt):
            access = replace(access, sandbox="read-only")
        journal.append(ev.AccessSet(access=access))
        await context.checkpoints.before()
        # A patch is refused if it would delete others' changes. Syncing the copy does not count.
        refused = attempt.finished.outcome == "failed"
        context.checkpoints.unseen_when_recorded = set(self._by_others) if refused else set()
        known = journal.state.files.checkpoints
        call = _map_call(_as_it_ran(attempt), self._paths)
        journal.append(ev.ModelReplied(parts=(call,), stop="end", usage=Usage(), cost=0.0))
        await ToolRunner(context, lambda: TOOLS).run(call)
        result = last_result(journal.state)
        await context.jobs.aclose()  # The recording has what these jobs wrote later.
        if result.finished.outcome == "refused":
            raise RefoldError(result.finished.note.removeprefix("Error: "))
        added = journal.state.files.checkpoints.since(known) or ()
        return result, [change.path for checkpoint in added for change in checkpoint.changes]

    def _hidden(self, attempt: RecordedCall) -> tuple[str, ...]:
        """Return the paths hidden then or now, both in the copy and in the project."""
        names = (*(attempt.state.authority.access or Access()).hidden, *self._always_hidden)
        originals = [n if n.startswith("~") else os.path.join(self._original, n) for n in names]
        return tuple(dict.fromkeys((*originals, *map(self._paths.to_copy, names))))

    def _printed(self, results: Iterable[ToolResult]) -> bytes:
        text = "".join(result.printed.head + result.printed.tail for result in results)
        return os.fsencode(self._paths.to_project(text))

    def _add_notes(self) -> None:
        notes = self._report.notes
        for reason, seqs in self._skipped.items():
            events = ", ".join(map(str, seqs[:10])) + (", …" if len(seqs) > 10 else "")
            notes.append(f"Calls taken from the recording, since {reason}: event {events}.")
        if self._mirror.missing:
            notes.append(
                f"Not in the log, so not in the temporary folder: "
                f"{some_paths(self._mirror.missing, 12)}. `--link PATH` adds one, read-only."
            )


def _is_read_only_subagent(attempt: RecordedCall) -> bool:
    """Return whether a read-only subagent made the call. It is run read-only again."""
    access = attempt.state.authority.access
    return bool(attempt.state.parent and access and access.sandbox == "read-only")


def _had_other_access(attempt: RecordedCall) -> bool:
    confinement, access = attempt.started.confinement, attempt.state.authority.access
    if confinement is None:
        return False
    if confinement.network or attempt.reached_a_host:
        return True
    if confinement.writable and not (access and access.writable):  # For this one command.
        return True
    if _is_read_only_subagent(attempt):
        return False
    # Commands that ran side by side were read-only too, but would do the same in any sandbox.
    if confinement.mode == "read-only" and access:
        return access.sandbox == "read-only" or access.permission == "plan"
    return confinement.mode != "workspace-write"


def _as_it_ran(attempt: RecordedCall) -> ToolCall:
    """Return the call with any edit by the user or a hook, and enough time to finish."""
    call, started = attempt.call, attempt.started
    if started.command is not None:
        wait_ms = max(_LEAST_WAIT_MS, _SLOWER_AT_MOST * (attempt.finished.ts - started.ts))
        with suppress(ValueError, TypeError, RecursionError):
            given = json.loads(call.arguments) | {"cmd": started.command, "yield_time_ms": wait_ms}
            return ToolCall(call.id, call.name, json.dumps(given, ensure_ascii=False))
    return call


def _map_call(call: ToolCall, paths: PathMapper) -> ToolCall:
    """Make the absolute paths in a call's arguments lead into the copy."""
    if call.freeform:
        return replace(call, arguments=paths.to_copy(call.arguments))
    try:
        arguments = msgspec.json.decode(call.arguments, type=dict)
    except (ValueError, RecursionError):
        return call  # The tool will report the error.
    mapped = {k: paths.to_copy(v) if isinstance(v, str) else v for k, v in arguments.items()}
    return replace(call, arguments=msgspec.json.encode(mapped).decode())


def _ending(finished: ev.ToolFinished) -> str:
    if finished.exit_code is None or finished.outcome == "timed_out":
        return f"the outcome {finished.outcome!r}"
    return f"exit code {finished.exit_code}"
