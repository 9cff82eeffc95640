"""Lays out the turns of every branch of a session as rows of a tree."""

from collections.abc import Iterator
from typing import NamedTuple

from refold.events import types as ev
from refold.events.state import State
from refold.events.views.timeline import Node, tree


class Row(NamedTuple):
    node: Node
    parent: int | None
    depth: int
    branches_off: bool

    @property
    def lines(self) -> str:
        bullet = "●" if self.node.is_current else "○"
        if self.branches_off:
            return "│ " * (self.depth - 1) + "├─" + bullet
        return "│ " * self.depth + bullet

    @property
    def label(self) -> str:
        if isinstance(self.node.mark, ev.UserMessage):
            return f"turn {self.node.turn}"
        if isinstance(self.node.mark, ev.AdoptionStarted):
            return "adopted"
        if isinstance(self.node.mark, ev.RollbackStarted):
            return "reverted"
        return "excluded" if isinstance(self.node.mark, ev.Excluded) else "compacted"


def rows_of(state: State) -> Iterator[Row]:
    """Yield the rows in display order. Only side branches are indented, to keep the tree flat."""
    pending = _stacked(tree(state), None, 0)
    while pending:
        yield (row := pending.pop())
        pending += _stacked(row.node.children, row.node.mark.seq, row.depth)


def _stacked(nodes: list[Node], parent: int | None, depth: int) -> list[Row]:
    """Return sibling rows for a stack, so that the main branch is shown after side branches."""
    nodes = sorted(nodes, key=lambda node: (node.is_current, node.mark.seq), reverse=True)
    return [Row(node, parent, depth + (index > 0), index > 0) for index, node in enumerate(nodes)]
