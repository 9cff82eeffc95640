"""Attribute the lines of a file as it was committed, which may be long before its latest write."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from refold.events.store.blobs import digest_of
from refold.runtime.history.authorship import Authorship, Version, split_lines
from refold.runtime.history.file_history import History, Step
from refold.runtime.history.origin import Origin


class CommitTimes(NamedTuple):
    """In git's whole seconds. A rebase or an amend changes only the time of committing."""

    since: int  # When the work on the commit began.
    authored: int
    committed: int


class LineCounts(Struct):
    """Numbers of lines, by session."""

    added: Counter[str] = field(default_factory=Counter)
    deleted: Counter[str] = field(default_factory=Counter)
    overridden: Counter[str] = field(default_factory=Counter)  # By the user, afterwards.

    def add(self, other: "LineCounts") -> None:
        self.added.update(other.added)
        self.deleted.update(other.deleted)
        self.overridden.update(other.overridden)


class CommittedFile:
    """Follows one file through its commits. If they come oldest first, each write is read once."""

    def __init__(self, file: Path, history: History) -> None:
        self._file, self._history, self._steps = file, history, history.steps_to(file)
        self._start_again()

    def once_had(self, content: bytes) -> bool:
        """Say whether a write left exactly this content."""
        return bool(self._steps) and digest_of(content) in {step.after for step in self._steps}

    def attribute(
        self, content: bytes, new: Collection[int], times: CommitTimes
    ) -> tuple[dict[int, Origin], LineCounts]:
        """Return the agent's lines among the commit's `new` ones, and what each session did."""
        digest, lines = digest_of(content), split_lines(content)
        new = [number for number in new if number <= len(lines)]  # To git, a lone BOM is a line.
        end = self._steps_in_commit(digest, {lines[number - 1] for number in new}, times)
        if end < len(self._counts):
            self._start_again()
        self._counts += map(self._play, self._steps[len(self._counts) : end])
        now = self._authorship.found(self._file, digest, lines)
        counts = LineCounts(overridden=_lost(self._authorship.latest(self._file), now))
        for step, own in zip(self._steps, self._counts, strict=False):
            if step.write.ts // 1000 >= times.since:
                counts.add(own)
        return {number: owner for number in new if (owner := now.owners[number - 1])}, counts

    def _start_again(self) -> None:
        self._authorship = Authorship[Path, Origin](self._history.home.blobs)
        self._counts: list[LineCounts] = []  # One for each step that has been played.

    def _steps_in_commit(self, digest: str, new_lines: set[bytes], times: CommitTimes) -> int:
        """Return how many of the steps led to the committed content."""
        authored, committed = map(self._steps_begun, (times.authored, times.committed))
        versions = list(self._versions(committed))
        if seen := [end for end, blob in versions if blob == digest]:
            return seen[-1]
        if authored >= committed:
            return committed
        # The commit was rewritten. An amend takes in later work and a rebase does not, so its work
        # ends with the first version that has its new lines, or else the most of them.
        best = len(new_lines), authored
        for end, blob in versions:
            if end >= authored and blob and best[0]:
                with self._history.noting_lost_blobs():
                    missing = new_lines.difference(split_lines(self._history.home.blobs[blob]))
                    best = min(best, (len(missing), end))
        return best[1]

    def _steps_begun(self, time_s: int) -> int:
        # A command that edits and then commits is logged after its commit, so its start counts.
        begun = (n for n, step in enumerate(self._steps, 1) if step.write.began // 1000 <= time_s)
        return max(begun, default=0)

    def _versions(self, end: int) -> Iterator[tuple[int, str | None]]:
        """Yield the file's blobs up to a step, each with the number of steps that led to it."""
        for number, step in enumerate(self._steps[:end]):
            if step.file == self._file:
                yield from ((number, step.before), (number + 1, step.after))

    def _play(self, step: Step) -> LineCounts:
        counts, origin, earlier = (
            LineCounts(),
            step.write.origin,
            self._authorship.latest(step.source),
        )
        with self._history.noting_lost_blobs():
            old = step.play_on(self._authorship)
            if origin and not step.merged:
                new = self._authorship.latest(step.file).owners
                added = new.count(origin) - old.owners.count(origin)
                counts.added[origin.session] = added
                counts.deleted[origin.session] = len(old.owners) + added - len(new)
                counts.overridden = _lost(earlier, old)
        return counts


def _lost(earlier: Version[Origin], later: Version[Origin]) -> Counter[str]:
    """Count each session's lines that one version has and a later one lacks."""
    if earlier is later:
        return Counter()
    lost = Counter(filter(None, earlier.owners)) - Counter(filter(None, later.owners))
    return Counter(owner.session for owner in lost.elements())
