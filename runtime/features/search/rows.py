"""Turn a file into the rows of the index. This runs in the parser's process."""

import hashlib
import os
from typing import NamedTuple

from refold.runtime.features.search.chunks import chunks_of
from refold.runtime.search_terms import indexed
from refold.sandbox.outline.symbols import Symbol

Row = tuple[object, ...]  # Plain tuples, which are several times as quick to send as named ones.


class Rows(NamedTuple):
    """One file's rows in each table, without their ids."""

    symbols: list[Row]
    chunks: list[Row]
    terms: list[Row]  # One for each chunk.


def rows_of(path: str, lines: list[str], symbols: list[Symbol]) -> Rows:
    rows, in_path = Rows(list(map(tuple, symbols)), [], []), path_terms(path)
    for chunk in chunks_of(lines, symbols):
        # The vector is stored under this key, so it survives a rename and other edits to the file.
        key = hashlib.sha256(f"{chunk.name}\n{chunk.text}".encode()).digest()[:12]
        rows.chunks.append((key, *chunk))
        rows.terms.append((indexed(chunk.name), in_path, indexed(chunk.text)))
    return rows


def path_terms(path: str) -> str:
    return indexed(os.path.splitext(path)[0])
