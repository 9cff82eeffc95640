"""Import memories from PaiCLI's `long_term_memory.json`."""

from pathlib import Path

import msgspec
from msgspec import Struct

from refold.events.errors import RefoldError, UsageError
from refold.runtime.features.memory.storage import MAX_FILE_BYTES, MAX_MEMORIES
from refold.runtime.features.memory.store import Memories, NewMemory

USUAL_PLACE = "~/.paicli/memory/long_term_memory.json"


class ImportSummary(Struct, frozen=True):
    """The result of an import."""

    added: int
    known: int  # The number of facts that existed already.
    skipped: list[str]  # One reason for each skipped entry.


class _Metadata(Struct):
    scope: str | None = None
    project: str | None = None


class _Entry(Struct):
    content: str
    type: str = "FACT"
    metadata: _Metadata | None = None


def import_file(memories: Memories, path: Path) -> ImportSummary:
    """Add the facts in a PaiCLI file to the memories. Other entries are skipped."""
    drafts, skipped = [], []
    for number, raw in enumerate(_entries(path), 1):
        try:
            drafts.append(_draft(memories, msgspec.json.decode(raw, type=_Entry)))
        except (UsageError, msgspec.DecodeError) as error:
            skipped.append(f"entry {number}: {error}")
    added = sum(each.is_new for each in memories.add_all(drafts))
    return ImportSummary(added, len(drafts) - added, skipped)


def _entries(path: Path) -> list[msgspec.Raw]:
    try:
        if not path.is_file():
            raise UsageError(f"there is no file {path}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over 64 MB, which is too large for memories")
        entries = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[msgspec.Raw])
    except OSError as error:
        raise RefoldError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise RefoldError(f"{path} is not PaiCLI's JSON array in UTF-8: {error}") from error
    if len(entries) > MAX_MEMORIES:
        raise UsageError(f"{path} has over {MAX_MEMORIES:,} entries, which is too many")
    return entries


def _draft(memories: Memories, entry: _Entry) -> NewMemory:
    if entry.type.strip().upper() != "FACT":
        raise UsageError(f"its type is {entry.type[:40]}, not FACT")
    draft, metadata = memories.draft(entry.content, scope="user"), entry.metadata or _Metadata()
    if metadata.scope != "project":
        return draft
    if not (project := Path(metadata.project or "")).is_absolute() or "\0" in str(project):
        raise UsageError("its project is not a folder's full path")
    return draft._replace(project=project.resolve())
