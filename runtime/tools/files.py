"""The `read_file`, `list_files` and `search_files` tools, which the safe harness adds."""

import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Annotated

import anyio
from msgspec import Meta, Struct
from msgspec.structs import replace

from refold.events.errors import RefoldError
from refold.events.history import HEAD_CHARS, TAIL_CHARS
from refold.events.secrets.output import OutputMasker
from refold.runtime.tools.output import NOT_UTF8
from refold.runtime.tools.schema import UNLISTED
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext
from refold.sandbox import search
from refold.sandbox.browse import READ_BYTES, Bounds, open_text

PAGE_LINES = 500
_PAGE_CHARS = HEAD_CHARS + TAIL_CHARS  # Longer output would be shortened for the model.
_LINE_CHARS = 2000

_Positive = Annotated[int, Meta(ge=1)]
_Short = Annotated[str, Meta(max_length=1000)]


class ReadArguments(Struct):
    path: str
    line_start: _Positive = 1
    line_end: _Positive | None = None


class ListArguments(Struct):
    path: str = "."
    pattern: _Short = ""
    limit: _Positive = 200


class SearchFilesArguments(Struct):
    query: Annotated[str, Meta(min_length=1, max_length=1000)]
    path: str = "."
    glob: _Short = ""
    literal: bool = False
    limit: _Positive = 100
    # Other agents' search tools have these.
    ignore_case: Annotated[bool, UNLISTED] = False
    before: Annotated[int, Meta(ge=0, le=1000), UNLISTED] = 0
    after: Annotated[int, Meta(ge=0, le=1000), UNLISTED] = 0
    names_only: Annotated[bool, UNLISTED] = False


async def _read(context: ToolContext, call: ActiveCall, arguments: ReadArguments) -> None:
    path, first = _bounds(context, arguments.path).resolve(arguments.path), arguments.line_start
    last = arguments.line_end or first + PAGE_LINES - 1
    if last < first:
        raise RefoldError("line_end comes before line_start.")
    call.output, note = await anyio.to_thread.run_sync(
        _page, path, first, last, context.journal.masker, abandon_on_cancel=True
    )
    if note:
        call.notes.append(note)
    if "\ufffd" in call.output:
        call.notes.append(NOT_UTF8)


def _page(path: Path, first: int, last: int, masker: OutputMasker) -> tuple[str, str]:
    """Return a range of numbered lines, and a note about anything that was left out."""
    page, number = "", 0
    with open_text(path) as text:
        for number, (line, passed) in enumerate(text, 1):
            if number < first:
                continue
            line = masker.mask(line)  # Mask first, because truncating could split a key.
            if left_out := passed + len(line[_LINE_CHARS:].encode()):
                line = f"{line[:_LINE_CHARS]} [about {left_out:,} more bytes left out]"
            numbered = f"{number}\t{line}\n"
            if number > last or len(page) + len(numbered) > _PAGE_CHARS:
                return page, f"There is more, from line_start={number}."
            page += numbered
    if text.cut_short:
        return page, f"Only the first {READ_BYTES >> 20} MB can be read here. Use a command."
    return page, "" if page else f"The file has {number} lines."


async def _list(context: ToolContext, call: ActiveCall, arguments: ListArguments) -> None:
    bounds = _bounds(context, arguments.path)
    start, most = bounds.resolve(arguments.path), min(arguments.limit, 2000)
    with anyio.move_on_after(search.LIMIT_S):
        found = bounds.walk(start, arguments.pattern, anyio.from_thread.check_cancelled)
        names = await anyio.to_thread.run_sync(list, map(bounds.name, islice(found, most + 1)))
        return _fill(call, names, most)
    raise RefoldError("The folder is too large to go through. Give a narrower path.")


async def _search(context: ToolContext, call: ActiveCall, arguments: SearchFilesArguments) -> None:
    bounds, most = _bounds(context, arguments.path), min(arguments.limit, 1000)
    pattern = re.escape(arguments.query) if arguments.literal else arguments.query
    start, keys = str(bounds.resolve(arguments.path)), tuple(context.journal.masker.known_values)
    below = context.sandbox.hidden_below(Path(start), context.gate.access)
    bounds = replace(bounds, hidden=(*bounds.hidden, *map(str, below)))
    pattern = f"(?i){pattern}" if arguments.ignore_case else pattern
    shown = arguments.before, arguments.after, arguments.names_only
    hits, ended = await search.run(
        search.Search(bounds, start, pattern, arguments.glob, most + 1, keys, *shown)
    )
    if not ended:
        call.outcome = "timed_out"
        call.notes.append(f"Stopped after {search.LIMIT_S} s. Simplify the query, or narrow path.")
    _fill(call, hits, most)


def _fill(call: ActiveCall, lines: Iterable[str], most: int) -> None:
    """Put lines in the output until it is full, and add a note if some did not fit."""
    for count, line in enumerate(lines):
        if count == most or len(call.output) + len(line) >= _PAGE_CHARS:
            call.notes.append(f"Only the first {count} are shown. Narrow it down for the rest.")
            break
        call.output += f"{line}\n"
    if not (call.output or call.notes):
        call.notes.append("Nothing was found. What git ignores is left out, unless path names it.")


def _bounds(context: ToolContext, path: str) -> Bounds:
    access = replace(context.gate.access, sandbox="workspace-write")
    roots = (context.workspace, *context.sandbox.writable_paths(access))
    hidden = context.sandbox.hidden_paths(access, path)
    return Bounds(tuple(map(str, roots)), tuple(map(str, hidden)))


READ_FILE = Tool(
    "read_file",
    f"Read a text file, with line numbers: {PAGE_LINES} lines unless line_end.",
    ReadArguments,
    _read,
    kind="read",
    title=lambda arguments: f"Read {arguments.path}",
    claude_names=("Read",),
    claude_arguments={"path": "file_path", "line_start": "offset"},
    read_only=True,
    shows_files=True,
)
LIST_FILES = Tool(
    "list_files",
    "List the files under path that git does not ignore. pattern is a glob.",
    ListArguments,
    _list,
    kind="read",
    title=lambda arguments: f"List {arguments.pattern or 'files'} in {arguments.path}",
    claude_names=("Glob", "LS"),
    read_only=True,
)
SEARCH_FILES = Tool(
    "search_files",
    "Find the lines that match a Python regular expression, in the text files "
    "under path that git does not ignore. Start with (?i) to ignore case.",
    SearchFilesArguments,
    _search,
    kind="search",
    title=lambda arguments: f"Search for {arguments.query} in {arguments.path}",
    claude_names=("Grep",),
    claude_arguments={"query": "pattern"},
    read_only=True,
)
