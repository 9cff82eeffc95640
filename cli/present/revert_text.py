"""Hunks, old versions of files, and the way out of a revert's conflicts, in words."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from refold.cli.output import Line, one_line
from refold.cli.present import formatting
from refold.events.secrets.masking import Secrets

if TYPE_CHECKING:
    from refold.runtime.history.hunks import Hunk
    from refold.runtime.history.rollback import Rollback

BINARY = "This is a binary file. To get its bytes, send the output of `refold show` to a file."
NO_HUNKS = "The files hold no changes by the agent."


def dependents_of(planned: "Rollback") -> Iterator[Line]:
    """Name the later calls that are in the way, the latest first."""
    calls = {each.call: each for each in planned.dependents if each.turn}
    for _, each in sorted(calls.items(), reverse=True):
        prompt = one_line(each.prompt, 60)
        yield f'Later work depends on this: turn {each.turn}, "{prompt}" (event {each.call})', None


def hunks_of(hunks: Sequence["Hunk"]) -> Iterator[Line]:
    if not hunks:
        yield NO_HUNKS, "dim"
    for hunk in hunks:
        yield f"hunk {hunk.id}  {formatting.name(hunk.path)}", "bold"
        yield from hunk_lines(hunk)


def hunk_lines(hunk: "Hunk") -> Iterator[Line]:
    """Yield a hunk's patch, without the header lines that only repeat its path."""
    is_header = True
    for line in hunk.patch.removesuffix("\n").split("\n"):
        is_header = is_header and not line.startswith("@@")
        if not (is_header and line.startswith(("diff ", "index ", "--- ", "+++ "))):
            yield line.removesuffix("\r"), formatting.DIFF_STYLES.get(line[:1])


def file_text(content: bytes, secrets: Secrets) -> str | None:
    """Return a file's text with its secrets masked, or None if it is binary."""
    return None if b"\0" in content else secrets.mask(content.decode(errors="replace"))
