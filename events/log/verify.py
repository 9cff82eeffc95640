"""Check a log, the blobs that it needs and the requests that it records."""

import hashlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import BlobError
from refold.events.files import shown_path
from refold.events.log.reader import DamagedLog, LogReader, events_of_type
from refold.events.log.request_splices import MAX_REQUEST_BYTES, bytes_of
from refold.events.log.subagent_logs import Member, heads_of, subagents
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.store.refs import BlobRefs, check_team_size

OTHER_HEAD = "its log never had the head that its parent recorded: it was cut, or rewritten"

_REWRITES = (ev.Purged, ev.Exported)


class Fault(Struct, frozen=True, omit_defaults=True):
    kind: Literal["line", "blob", "request", "head", "missing", "signature"]
    seq: int | None
    message: str
    blob: str | None = None
    path: str | None = None
    subagent: str | None = None  # If set, `seq` is an event of this subagent's log.


class Anchor(Struct, frozen=True):
    """How the log relates to a head that was noted earlier."""

    status: Literal["same", "grown", "purged", "exported", "unknown"]
    seq: int | None = None  # The last event under that head, or the event that names it.


class Verification(Struct, frozen=True):
    ok: bool
    events: int  # The number of events before the first damaged line.
    blobs: int
    requests: int
    head: str
    faults: tuple[Fault, ...]
    anchor: Anchor | None
    rewrites: tuple[int, ...]  # The purges and exports that changed earlier events.
    torn_bytes: int  # The size of an incomplete last line, from a crash or a running session.
    too_new: str | None
    subagents: int = 0  # `blobs` and `requests` include those of the subagents.
    purged_tasks: tuple[str, ...] = ()  # A purge invalidated the heads recorded for these.
    signer: str | None = None  # Set once a signature has been checked, and is valid.


class ReadLog:
    """The result of one pass over a log, which checks each line and stops at any damage."""

    def __init__(self, path: Path, blobs: BlobStore) -> None:
        self.refs = BlobRefs(blobs)
        self.non_deltas: list[ev.Event] = []  # The state keeps most of them in memory anyway.
        # A bound method here would make a cycle, which keeps a whole log in memory.
        on_event = partial(_note, self.non_deltas, self.refs)
        self.reader = LogReader(path, every_line=True, on_event=on_event)
        self.outcome: State | DamagedLog
        try:
            self.outcome = self.reader.state()
        except DamagedLog as damage:
            self.outcome = damage


def _note(events: list[ev.Event], refs: BlobRefs, event: ev.Event) -> None:
    events.append(event)
    refs.add(event)


def verify(
    path: Path,
    blobs: BlobStore,
    head: str | None = None,
    *,
    already_read: Iterable[ReadLog] = (),
    known_sound: Iterable[str] = (),
) -> Verification:
    """Check a log and its subagents' logs. `head` is an earlier head, or a prefix of one."""
    sound = set(known_sound)
    by_path = {each.reader.path: each for each in already_read}
    verdict, needs = _verify_one(by_path.get(path) or ReadLog(path, blobs), blobs, head, sound)
    faults, digests, requests = list(verdict.faults), needs.digests(), verdict.requests
    members, purged, versions = subagents(path), [], 0
    for member in members:
        found = [Fault("missing", None, "its log is missing")]
        if member.log:
            log = by_path.get(member.log) or ReadLog(member.log, blobs)
            own, needs = _verify_one(log, blobs, None, sound)
            versions += len(needs.versions)
            check_team_size(versions)
            found = list(own.faults)
            requests += own.requests
            digests |= needs.digests()
            standing = "kept" if any(f.kind == "line" for f in found) else recorded_heads(member)
            if standing == "purged":
                purged.append(member.label)
            elif standing == "lost":
                found.append(Fault("head", None, OTHER_HEAD))
        faults += (
            replace(fault, message=f"{member.label}: {fault.message}", subagent=member.session)
            for fault in found
        )
    return replace(
        verdict,
        ok=not faults,
        faults=tuple(faults),
        blobs=len(digests),
        requests=requests,
        subagents=len(members),
        purged_tasks=tuple(purged),
    )


def recorded_heads(member: Member) -> Literal["kept", "purged", "lost"]:
    """Check that a subagent's log has had each head that its parent recorded."""
    assert member.log
    lacking = {end.head: end.ts for end in member.ends if end.head}
    for head in heads_of(member.log):
        lacking.pop(head, None)
    if not lacking:
        return "kept"
    purges = events_of_type(member.log, "purged")
    return "purged" if any(purge.ts >= max(lacking.values()) for purge in purges) else "lost"


def _verify_one(
    log: ReadLog, blobs: BlobStore, head: str | None, sound: set[str]
) -> tuple[Verification, BlobRefs]:
    """Check one log. `sound` collects the blobs that have passed, so that none is read twice."""
    needs, reader, requests = log.refs, log.reader, _Requests(blobs)
    for event in log.non_deltas:
        requests.add(event)
    rewrites = [event for event in log.non_deltas if isinstance(event, _REWRITES)]
    faults, too_new = [], None
    if isinstance(log.outcome, DamagedLog):
        damage = log.outcome
        events = damage.line - 1
        faults.append(Fault("line", damage.line, f"line {damage.line} is damaged: {damage.fault}"))
    else:
        events, too_new = reader.seq, log.outcome.too_new
    anchor = None
    if head and not faults:
        anchor = _anchor(reader, head, rewrites)
        faults += _head_faults(anchor, rewrites)
    faults += _blob_faults(needs, blobs, sound) + requests.faults
    verdict = Verification(
        ok=not faults,
        events=events,
        blobs=len(needs.digests()),
        requests=requests.count,
        head=reader.chain.head,
        faults=tuple(faults),
        anchor=anchor,
        rewrites=tuple(event.seq for event in rewrites if event.redactions or event.withheld),
        torn_bytes=len(reader.torn),
        too_new=too_new,
    )
    return verdict, needs


class _Requests:
    """Checks requests. Each continues its base's hash, so the cost is linear in the log."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._events: list[Any] = []  # By seq, with None for each delta.
        # Each request's body, without its tail.
        self._bodies: dict[int, tuple[hashlib._Hash, int]] = {}
        self.faults: list[Fault] = []
        self.count = 0

    def add(self, event: ev.Event) -> None:
        if deltas := event.seq - 1 - len(self._events):
            self._events += [None] * deltas
        self._events.append(event)
        if type(event) is ev.ModelRequested:
            self.count += 1
            if not self._rebuilds(event):
                message = f"request {event.seq} does not rebuild to the bytes that were sent"
                self.faults.append(Fault("request", event.seq, message))

    def _rebuilds(self, request: ev.ModelRequested) -> bool:
        try:
            base, size = self._bodies[request.base] if request.base else (hashlib.sha256(), 0)
            body = base.copy()
            for part in request.parts:
                added = bytes_of(self._events, part, self._blobs)
                body.update(added)
                if (size := size + len(added)) > min(request.size, MAX_REQUEST_BYTES):
                    return False
        except (LookupError, TypeError, ValueError, AttributeError):
            return False
        self._bodies[request.seq] = body.copy(), size
        body.update(tail := request.tail.encode())
        return (body.hexdigest(), size + len(tail)) == (request.sha256, request.size)


def _blob_faults(needs: BlobRefs, blobs: BlobStore, sound: set[str]) -> list[Fault]:
    faults = [
        Fault("blob", seq, f"the list of files at event {seq} cannot be read: {error}")
        for seq, error in needs.unreadable_manifests.items()
    ]
    first: dict[str, tuple[int, str | None]] = {d: (s, None) for d, s in needs.attachments.items()}
    for at, name, state in needs.versions:
        if state and state.blob:
            first.setdefault(state.blob, (at, name))
    for digest, content in blobs.get_all([digest for digest in first if digest not in sound]):
        try:
            if content is None:
                blobs[digest]  # This raises an error that gives the reason.
            sound.add(digest)
        except BlobError as error:
            seq, path = first[digest]
            purpose = f" for {shown_path(path)}" if path else ""
            faults.append(
                Fault("blob", seq, f"{error}; event {seq} needs it{purpose}", digest, path)
            )
    return sorted(faults, key=lambda fault: fault.seq or 0)


def _anchor(reader: LogReader, head: str, rewrites: list[ev.Purged | ev.Exported]) -> Anchor:
    if reader.chain.head.startswith(head):
        return Anchor("same", reader.seq)
    again = LogReader(reader.path)
    for event, _ in again.with_lines():
        if again.chain.head.startswith(head):
            return Anchor("grown", event.seq)
    for rewrite in rewrites:
        if rewrite.old_head.startswith(head):
            return Anchor("purged" if isinstance(rewrite, ev.Purged) else "exported", rewrite.seq)
    return Anchor("unknown")


def _head_faults(anchor: Anchor, rewrites: list[ev.Purged | ev.Exported]) -> list[Fault]:
    if anchor.status in ("same", "grown"):
        return []
    if anchor.seq:
        act = "purge" if anchor.status == "purged" else "export"
        message = (
            f"the log was {anchor.status} since: event {anchor.seq} names that as its old head. "
            f"Anyone could write such an event, so check against the head that the {act} printed"
        )
    else:
        message = "the log never had that head: its tail was cut off, or it was rewritten"
        if rewrites:
            message += f". Heads from before event {rewrites[-1].seq}, a purge or export, are void"
    return [Fault("head", anchor.seq, message)]
