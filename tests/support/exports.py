"""Helpers to inspect exports, and to build invalid ones."""

import hashlib
import json
import zipfile

from refold.events.log.lines import HashChain

TOKEN = "ghp_" + "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"


def members(export):
    with zipfile.ZipFile(export) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def unpacked(export):
    """Every byte in an export, and the text of its deltas joined."""
    found = members(export)
    return b"\n".join([*found.values(), joined_deltas(found["session.jsonl"])])


def joined_deltas(log):
    deltas = [event for event in events_in(log) if event["type"] == "model_delta"]
    pieces = [p for name in ("text", "reasoning") for delta in deltas for p in delta.get(name, ())]
    pieces += [p for delta in deltas for call in delta.get("calls", {}).values() for p in call]
    return "".join(pieces).encode()


def events_in(log):
    return [json.loads(line) for line in log.splitlines()]


def sealed(events):
    """Build a log with a valid hash chain, even if its events are invalid."""
    chain = HashChain()
    bare = ({name: value for name, value in event.items() if name != "hash"} for event in events)
    return b"".join(chain.seal(json.dumps(event, separators=(",", ":")).encode()) for event in bare)


def pack(path, contents):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return path


def blob_name(content):
    return f"blobs/{hashlib.sha256(content).hexdigest()}"
