"""From a log to its page."""

import os
from pathlib import Path

from refold.cli.arguments import home, workspace
from refold.cli.html.data import session_data
from refold.cli.html.page import page
from refold.cli.html.redacted_log import shareable
from refold.cli.spinner import waiting
from refold.events.log.reader import LogReader
from refold.events.log.subagent_logs import lead_of
from refold.events.secrets.known_keys import Secrets
from refold.events.state import State
from refold.runtime.history.archive import opened
from refold.runtime.history.log import workspace_of
from refold.runtime.project.keys import Keys

_OUR_MARK = b'<meta name="generator" content="refold view">'


def drawn(log: Path, *, redact: bool) -> bytes:

    def keys_in(state: State) -> Secrets:
        if (parent := lead_of(log)) != log:
            state = LogReader(parent).state()
        folder = workspace_of(state, workspace()) if home().keeps(log) else workspace()
        return Keys(os.environ, folder, home()).secrets

    source = shareable(log, home(), workspace()) if redact else opened(log, home())
    with waiting("drawing"), source as (path, blobs):
        return page(session_data(path, blobs, keys_in))


def is_someone_elses(target: Path) -> bool:
    if not target.is_file():
        return target.exists()
    with target.open("rb") as file:
        start = file.read(256)
    return bool(start) and _OUR_MARK not in start
