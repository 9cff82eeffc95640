"""An isolated copy of a project for a session to work in. See docs/working-trees.md."""

import os
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from refold.events.files import FileState
from refold.events.store.home import Home
from refold.sandbox.copies import lease as leases
from refold.sandbox.copies.build import CopySpec, WorkingTree, top_of
from refold.sandbox.copies.worker import carry_out

__all__ = ["WorkingTree", "leased_folder", "remove_tree", "working_tree"]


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
    async with leased_folder(home, name, top, source) as lease:
        spec = CopySpec(
            home=home.folder,
            blobs=home.blobs.folder,
            source=source,
            top=top,
            place=lease.place,
            files=dict(files),
            environment=dict(environment),
            commit=commit,
            hidden=[Path(os.path.realpath(path)) for path in hidden],
        )
        tree = await carry_out(spec, lease)
        lease.mark_whole()
        yield tree


@asynccontextmanager
async def leased_folder(
    home: Home, name: str, top: Path, source: Path
) -> AsyncIterator[leases.TempDirLease]:
    """An empty folder that is gone when the block ends."""

    def make_room() -> None:
        remove_tree(home, name)
        leases.sweep(home.folder, spare_s=leases.SPARE_S)

    await anyio.to_thread.run_sync(make_room)
    lease = leases.TempDirLease(home.folder, name, top, source)
    try:
        yield lease
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(lease.close)


def remove_tree(home: Home, name: str) -> None:
    leases.discard(home.folder, name)
