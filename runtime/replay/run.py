"""A whole replay of a log or an export, for the command line and for pytest."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import anyio

from refold.events.family import Member, lead_of, subagents
from refold.events.home import Home
from refold.events.reader import DamagedLog, LogReader
from refold.events.verify import recorded_heads
from refold.runtime.opening import workspace_of
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.replay.compare import compare
from refold.runtime.replay.recording import Recording
from refold.runtime.replay.report import OnCall, Report
from refold.runtime.replay.requests import translated
from refold.runtime.settings import load
from refold.runtime.transfer import opened


def replay(
    source: Path,
    home: Home,
    current: Path,
    *,
    execute: bool = False,
    links: Sequence[str] = (),
    choice: ModelChoice | None = None,
    on_call: OnCall = lambda seq, command: None,
) -> Report:
    """With its subagents. `links` are lent from the session's own folder, else from `current`."""
    with opened(source, home) as (path, blobs):
        settings, workspace = load(home.folder, os.environ), current
        if execute and home.keeps(path):
            workspace = workspace_of(LogReader(lead_of(path)).state(), current)

        def replay_one(log: Path, on_call: OnCall) -> Report:
            recording = Recording(log, blobs)
            translations = list(translated(recording, choice, settings)) if choice else []
            report = compare(recording)
            report.translations = translations
            if execute:
                from refold.runtime.replay.rerun import rerun

                anyio.run(rerun, recording, blobs, report, home, workspace, links, on_call)
            return report

        report = replay_one(path, on_call)
        for member in subagents(path):
            own = _of_subagent(member, replay_one, on_call)
            report.include(own, member.task, member.session)
        return report


def _of_subagent(
    member: Member, replay_one: Callable[[Path, OnCall], Report], on_call: OnCall
) -> Report:
    report, fault = Report(), "it is missing"
    try:
        if member.log:
            report = replay_one(member.log, lambda seq, cmd: on_call(seq, f"[{member.task}] {cmd}"))
            fault = "it was cut, or rewritten" if recorded_heads(member) == "lost" else ""
    except DamagedLog as damage:
        fault = f"it is damaged at line {damage.line}: {damage.fault}"
    if fault:
        report.add("log", 0, fault)
    return report
