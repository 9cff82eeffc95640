"""Replay a log or an export. The command line and the pytest plugin both call this."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import anyio

from refold.events.log.reader import DamagedLog, LogReader
from refold.events.log.subagent_logs import Member, lead_of, subagents
from refold.events.log.verify import recorded_heads
from refold.events.store.home import Home
from refold.runtime.config.settings import load
from refold.runtime.history.archive import opened
from refold.runtime.history.log import workspace_of
from refold.runtime.history.replay.compare import compare
from refold.runtime.history.replay.recording import Recording
from refold.runtime.history.replay.report import OnCall, ReplayReport
from refold.runtime.history.replay.requests import translated
from refold.runtime.providers.catalog import ModelChoice


def replay(
    source: Path,
    home: Home,
    current: Path,
    *,
    execute: bool = False,
    links: Sequence[str] = (),
    choice: ModelChoice | None = None,
    on_call: OnCall = lambda seq, command: None,
) -> ReplayReport:
    """Replay a session and its subagents. `links` come from its workspace, or from `current`."""
    with opened(source, home) as (path, blobs):
        settings, workspace = load(home.folder, os.environ), current
        if execute and home.keeps(path):
            workspace = workspace_of(LogReader(lead_of(path)).state(), current)

        def replay_one(log: Path, on_call: OnCall) -> ReplayReport:
            recording = Recording(log, blobs)
            translations = list(translated(recording, choice, settings)) if choice else []
            report = compare(recording)
            report.translations = translations
            if execute:
                from refold.runtime.history.replay.rerun import rerun

                anyio.run(rerun, recording, blobs, report, home, workspace, links, on_call)
            return report

        report = replay_one(path, on_call)
        for member in subagents(path):
            own = _of_subagent(member, replay_one, on_call)
            report.include(own, member.task, member.session)
        return report


def _of_subagent(
    member: Member, replay_one: Callable[[Path, OnCall], ReplayReport], on_call: OnCall
) -> ReplayReport:
    report, problem = ReplayReport(), "it is missing"
    try:
        if member.log:
            report = replay_one(member.log, lambda seq, cmd: on_call(seq, f"[{member.task}] {cmd}"))
            problem = "it was truncated or rewritten" if recorded_heads(member) == "lost" else ""
    except DamagedLog as damage:
        problem = f"it is damaged at line {damage.line}: {damage.fault}"
    if problem:
        report.add("log", 0, problem)
    return report
