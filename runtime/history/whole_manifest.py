"""Completes a manifest that its session has only logged in part, without writing to the log."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.files import decode_path, encode_path
from refold.events.reducer import reduce_session
from refold.events.state import State
from refold.events.store.home import Home
from refold.runtime.history import log
from refold.sandbox.checkpoints.tracker import Tracker


def with_whole_manifest(
    state: State, home: Home, workspace: Path, environment: Mapping[str, str] = os.environ
) -> State:
    """Return a state whose manifest also has the folders that the session has not read.

    The session is still reading them, or was stopped first. A file there that is older than the
    manifest still holds what it did then. Any other is named as not covered.
    """
    partial, access = state.files.partial_manifest, state.authority.access
    if not (partial and partial.manifest and partial.seq > state.own_since):
        return state
    if state.workspace != encode_path(workspace) or not workspace.is_dir():
        return state
    project = log.load_project(home, workspace, environment, defer_errors=True)
    hidden = list(map(decode_path, project.hidden_in_workspace(access.hidden if access else ())))
    tracker = Tracker(workspace, home.blobs, home.folder, hidden=hidden)
    whole = tracker.complete(partial.manifest, partial.ts * 10**6, lambda paths: None)
    return reduce_session(state, replace(whole.completing(partial, state.files.git), covered=()))


def completion_for(fork: State, parent: State) -> ev.Checkpoint | None:
    """Return what completes a fork's partial manifest, if its parent has read more since."""
    if partial := fork.files.partial_manifest:
        fuller = next(each for each in parent.files.checkpoints if each.seq == partial.seq)
        if fuller.manifest != partial.manifest:
            return replace(fuller, ts=0, completes=partial.seq, git=fork.files.git)
    return None
