"""Answers questions about a repository's commits and objects."""

import heapq
from collections.abc import Iterable
from pathlib import Path

from refold.sandbox.git.dulwich_adapter import Objects

# A commit's date can be earlier than its parent's, so a search goes this far past its natural end.
_EXTRA_COMMITS = 500


class CommitGraph(Objects):
    def __init__(self, top: Path) -> None:
        super().__init__(top)
        self._commits: dict[str, tuple[int, list[str]]] = {}

    def between(self, include: Iterable[str | None], exclude: Iterable[str | None]) -> list[str]:
        """Return the commits that `include` reaches and `exclude` does not, the latest first.

        This is `git rev-list`. A missing object, and anything that is not an id, has no history.
        """
        excluded: dict[str, bool] = {}  # For every commit that has been reached.
        queue: list[tuple[int, str]] = []
        waiting: set[str] = set()  # Those in the queue that are not excluded.

        def reach(commit: str, *, is_excluded: bool) -> None:
            if commit not in excluded or (is_excluded and not excluded[commit]):
                excluded[commit] = is_excluded
                (waiting.discard if is_excluded else waiting.add)(commit)
                heapq.heappush(queue, (-self._read(commit)[0], commit))

        for tips, is_excluded in ((include, False), (exclude, True)):
            for tip in tips:
                if tip and not tip.startswith("ref: "):
                    reach(tip, is_excluded=is_excluded)
        found, oldest, extra = [], float("inf"), _EXTRA_COMMITS
        while queue and extra:
            time, parents = self._read(commit := heapq.heappop(queue)[1])
            if commit in waiting:
                waiting.remove(commit)
                found.append(commit)
                oldest = min(oldest, time)
            elif not waiting and time < oldest:
                extra -= 1
            for parent in parents:
                reach(parent, is_excluded=excluded[commit])
        return [commit for commit in found if not excluded[commit]]

    def _read(self, commit: str) -> tuple[int, list[str]]:
        if commit not in self._commits:
            self._commits[commit] = self.time_and_parents(commit)
        return self._commits[commit]
