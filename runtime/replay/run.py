"""A whole replay of a log or an export, for the command line and for pytest."""

import os
from collections.abc import Sequence
from pathlib import Path

import anyio

from refold.events.home import Home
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
    """`links` are lent from the session's own folder, or else from `current`."""
    with opened(source, home) as (path, blobs):
        recording = Recording(path, blobs)
        settings = load(home.folder, os.environ)
        translations = list(translated(recording, choice, settings)) if choice else []
        report = compare(recording)
        report.translations = translations
        if execute:
            from refold.runtime.replay.rerun import rerun

            own = workspace_of(recording.last_state(), current) if home.keeps(path) else current
            anyio.run(rerun, recording, blobs, report, home, own, links, on_call)
        return report
