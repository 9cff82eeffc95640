"""An isolated copy of a project for a session to work in. See docs/working-trees.md."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from refold.events.disk import storing
from refold.events.files import FileState
from refold.events.home import Home
from refold.sandbox.trees import claims
from refold.sandbox.trees.building import Builder, WorkingTree

__all__ = ["WorkingTree", "left_behind", "remove_tree", "sweep", "working_tree"]


@asynccontextmanager
async def working_tree(
    home: Home,
    source: Path,
    files: Mapping[str, FileState],
    environment: Mapping[str, str],
    *,
    name: str,
    commit: str | None = None,
    hidden: Collection[Path] = (),
) -> AsyncIterator[WorkingTree]:
    """A folder that holds `files`, and is gone when the block ends.

    It replaces one that a killed run left under this `name`. `commit` is its HEAD, if that is not
    to be the source's. Nothing of the `hidden` paths gets into it.
    """
    builder = await anyio.to_thread.run_sync(Builder, home, source, files, hidden)
    async with claimed(home, name, builder.top, builder.source) as claim:
        with storing(claim.folder):
            tree = await anyio.to_thread.run_sync(
                builder.build, claim, environment, commit, anyio.from_thread.check_cancelled
            )
        yield tree


@asynccontextmanager
async def claimed(home: Home, name: str, top: Path, source: Path) -> AsyncIterator[claims.Claim]:
    with anyio.CancelScope(shield=True):
        claim = await anyio.to_thread.run_sync(claims.Claim, home.folder, name, top, source)
    try:
        yield claim
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(claim.close)


def left_behind(home: Home, name: str) -> Path | None:
    """The folder of a tree whose process was killed."""
    return claims.abandoned(home.folder, name)


def remove_tree(home: Home, name: str) -> None:
    claims.discard(home.folder, name)


def sweep(home: Home, *, spare_s: float = 0, dry_run: bool = False) -> int:
    """Remove the trees whose owners are dead, and count them."""
    return claims.sweep(home.folder, spare_s=spare_s, dry_run=dry_run)
