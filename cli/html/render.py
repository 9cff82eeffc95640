"""Renders HTML pages. Their security policy allows only their own script and style."""

import hashlib
import html
import os
from base64 import b64encode
from collections.abc import Callable
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from refold.cli.arguments import home, workspace
from refold.cli.html.data import session_data
from refold.cli.html.prepared import Prepared, prepare
from refold.cli.html.redacted_log import shareable
from refold.cli.output import plain, waiting
from refold.events.log.lines import inert
from refold.events.log.reader import LogReader, without_collection
from refold.events.log.subagent_logs import lead_of
from refold.events.secrets.masking import Secrets
from refold.events.state import State
from refold.events.store.kept_blobs import KeptBlobs
from refold.runtime.history.archive import opened
from refold.runtime.history.log import workspace_of
from refold.runtime.history.signing import claimed_events
from refold.runtime.project.keys import Keys
from refold.sandbox.background_worker import background_worker

WORKER_ABOVE_BYTES = 2 * 2**20  # A shorter log is redacted before a worker could help.
_SCRIPTS = (  # In order.
    *("dom", "log", "place", "diff", "rows", "timeline", "filters", "files"),
    *("summary", "plots", "request", "inspector", "main"),
)
_GENERATOR_TAG = b'<meta name="generator" content="refold view">'


@without_collection()
def session_page(log: Path, *, redact: bool) -> bytes:
    return page_of(read_session(log, redact=redact))


def read_session(log: Path, *, redact: bool) -> dict[str, Any]:
    """Return the data that a session's page holds."""

    def keys_in(state: State) -> Secrets:
        if (parent := lead_of(log)) != log:
            state = LogReader(parent).state()
        folder = workspace_of(state, workspace()) if home().keeps(log) else workspace()
        return Keys(os.environ, folder, home()).secrets

    source = shareable(log, home(), workspace()) if redact else opened(log, home())
    with waiting("drawing"), ExitStack() as stack:
        prepared: Callable[[], Prepared] = Prepared
        if redact and home().keeps(log) and log.stat().st_size > WORKER_ABOVE_BYTES:
            worker = stack.enter_context(background_worker())
            prepared = worker.start(prepare, log.absolute(), home().blobs.folder.absolute()).result
        path, blobs = stack.enter_context(source)
        data = session_data(path, KeptBlobs(blobs), keys_in, prepared)
    data["provenance"] += _signature_text(log)
    return data


def _signature_text(source: Path) -> str:
    with opened(source, home()) as (log, _):
        events = claimed_events(log)
    if events is None:
        return ""
    if not events:
        return ". The log has a signature that does not fit it."
    return (
        f". The log has a signature for events 1 to {events}. This page is not signed and has not "
        "checked that signature: `refold verify --signers` does."
    )


def is_unrelated_file(target: Path) -> bool:
    """Return whether writing a page here would overwrite something that is not a refold page."""
    if not target.is_file():
        return target.exists()
    with target.open("rb") as file:
        start = file.read(256)
    return bool(start) and _GENERATOR_TAG not in start


def page_of(session: dict[str, Any]) -> bytes:
    style = _asset("page.css")
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_hash_source(script)}; style-src {_hash_source(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    # Without a "<", nothing in the data can end its element or open a comment.
    data = inert(msgspec.json.encode(session)).replace(b"<", b"\\u003c")
    # The data goes in last, as bytes: each copy of it as text could take four times its size.
    body = Template(_asset("page.html")).substitute(script=script, session="\0")
    return _framed(session["summary"]["title"], policy, style, body).replace(b"\0", data)


def static_page(title: str, body: str) -> bytes:
    """Return a page that runs no script. `body` must already be escaped HTML."""
    style = _asset("static.css")
    policy = f"default-src 'none'; style-src {_hash_source(style)}; base-uri 'none'"
    return _framed(title, policy, style, body)


def _framed(title: str, policy: str, style: str, body: str) -> bytes:
    filled = Template(_asset("frame.html")).substitute(
        policy=policy, title=html.escape(plain(title)), style=style, body=body
    )
    return filled.encode(errors="replace")


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")


def _hash_source(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
