"""An isolated copy of a project for a session to work in. See docs/working-trees.md."""

import os
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from refold.events.files import FileState
from refold.events.home import Home
from refold.sandbox.trees import claims
from refold.sandbox.trees.building import Order, WorkingTree, top_of
from refold.sandbox.trees.worker import carry_out

__all__ = ["WorkingTree", "claimed", "remove_tree", "working_tree"]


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
    source = source.resolve()
    top = await anyio.to_thread.run_sync(top_of, source)
    async with claimed(home, name, top, source) as claim:
        order = Order(
            home=home.folder,
            blobs=home.blobs.folder,
            source=source,
            top=top,
            place=claim.place,
            files=dict(files),
            environment=dict(environment),
            commit=commit,
            hidden=[Path(os.path.realpath(path)) for path in hidden],
        )
        tree = await carry_out(order, claim)
        claim.mark_whole()
        yield tree


@asynccontextmanager
async def claimed(home: Home, name: str, top: Path, source: Path) -> AsyncIterator[claims.Claim]:
    """An empty folder that is gone when the block ends."""

    def make_room() -> None:
        remove_tree(home, name)
        claims.sweep(home.folder, spare_s=claims.SPARE_S)

    await anyio.to_thread.run_sync(make_room)
    claim = claims.Claim(home.folder, name, top, source)
    try:
        yield claim
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(claim.close)


def remove_tree(home: Home, name: str) -> None:
    claims.discard(home.folder, name)
