"""The live branch of a file whose lines name their parents."""

from msgspec import Struct

from refold.runtime.sharing.importers.source import DEAD_BRANCHES, SourceFile
from refold.runtime.sharing.importers.transcript import ImportedEntry


class RecordNode(Struct, eq=False):
    id: str
    parent_id: str  # Empty at a root.
    entries: list[ImportedEntry]
    before: int  # Where its parent is, if that came earlier; else -1.


class RecordTree:
    def __init__(self, source: SourceFile) -> None:
        self._source = source
        self._nodes: list[RecordNode] = []
        self._latest: dict[str, int] = {}  # A line can be written again, under another parent.

    def add(self, node_id: str, parent_id: str, entries: list[ImportedEntry]) -> RecordNode:
        node = RecordNode(node_id, parent_id, entries, self._latest.get(parent_id, -1))
        self._latest[node_id] = len(self._nodes)
        self._nodes.append(node)
        return node

    def get(self, node_id: str) -> RecordNode | None:
        return self._nodes[self._latest[node_id]] if node_id in self._latest else None

    def span(self, first_id: str, last_id: str) -> list[RecordNode]:
        """The lines from one to another, in the order of the file."""
        if first_id not in self._latest or last_id not in self._latest:
            return []
        return self._nodes[self._latest[first_id] : self._latest[last_id] + 1]

    def branch(self, leaf: RecordNode | None) -> list[RecordNode]:
        """From the root to `leaf`."""
        path: dict[RecordNode, None] = {}
        at = self._nodes.index(leaf) if leaf else -1
        while at >= 0:
            node = self._nodes[at]
            if node in path:
                raise self._source.refusal("its parent links run in a circle")
            path[node] = None
            at = self._parent(node, at)
        live = {entry for node in path for entry in node.entries}
        if any(entry not in live for node in self._nodes for entry in node.entries):
            self._source.note(DEAD_BRANCHES)
        return list(reversed(path))

    def _parent(self, node: RecordNode, at: int) -> int:
        if node.before >= 0 or not node.parent_id:
            return node.before
        if node.parent_id in self._latest:
            return self._latest[node.parent_id]
        # To stop at a lost line would lose all that came before it, too.
        if at:
            self._source.note("Where a line's parent is missing, the line before it stands in.")
        return at - 1


def entries_of(branch: list[RecordNode]) -> list[ImportedEntry]:
    """Each once, though it may span several lines."""
    return list(dict.fromkeys(entry for node in branch for entry in node.entries))
