"""A temporary copy of a project, in which commands run sandboxed, offline and without keys."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from refold.events.access import Access
from refold.events.errors import UsageError
from refold.events.files import FileState
from refold.events.store.blobs import BlobStore
from refold.events.store.home import Home
from refold.runtime.config.settings import load
from refold.runtime.history.log import load_project
from refold.runtime.project.keys import Keys
from refold.sandbox.copies.lease import leased_folder
from refold.sandbox.copies.workspace_copy import WorkspaceCopy, repository_top
from refold.sandbox.exec import Exit, Sandbox


@asynccontextmanager
async def open_scratch(
    home: Home,
    workspace: Path,
    environment: Mapping[str, str],
    links: Iterable[str] = (),
    hidden: Iterable[str] = (),
    blobs: BlobStore | None = None,
    *,
    keep_caches: bool = True,
) -> AsyncIterator["ScratchCopy"]:
    """Make an empty copy with read-only `links` into `workspace`, until the block ends.

    Commands see neither `hidden` nor what the settings hide, in the copy or in the workspace.
    With `keep_caches`, they read and write the project's package caches.
    """
    linked, name = _check_links(workspace, links), f"scratch-{os.urandom(6).hex()}"
    # The copy needs as many parent folders as the links go up.
    top = (workspace, *workspace.parents)[
        max((Path(p).parts.count("..") for p in linked), default=0)
    ]
    async with leased_folder(home.folder, name, top, workspace) as lease:
        copy = WorkspaceCopy(home, workspace, lease.layout, blobs=blobs, backdate=True, watch=True)
        scratch = ScratchCopy(copy, home, environment, linked, hidden, keep_caches=keep_caches)
        async with aclosing(scratch):
            yield scratch


class ScratchCopy:
    """A `WorkspaceCopy` together with the sandbox that runs commands in it."""

    def __init__(
        self,
        copy: WorkspaceCopy,
        home: Home,
        environment: Mapping[str, str],
        linked: list[str],
        hidden: Iterable[str],
        *,
        keep_caches: bool,
    ) -> None:
        self.copy, workspace = copy, copy.source
        project = load_project(home, workspace, environment, defer_errors=True)
        keys = Keys(project.environment, project.root)  # For a worktree, these are its project's.
        self.secrets = keys.secrets  # A recorded .env may hold a key, so mask command output.
        copy.sync_to({})
        copy.link(linked, keys.command_environment)
        paths = project.hidden_paths(hidden)
        inside = (path for path in paths if workspace in path.parents)
        copies = (copy.folder / path.relative_to(workspace) for path in inside)
        self._access = Access(hidden=tuple(map(str, (*paths, *copies))))
        settings = load(home.folder, environment).values
        self.sandbox = Sandbox(
            copy.folder,
            home.folder,
            copy.layout.root.name,
            copy.environment,
            settings.sandbox_backend,
            image=settings.sandbox_image,
            secrets=keys.secrets,
            original=project.root,
            keep_caches=keep_caches,
        )

    async def sync_to(
        self, files: Mapping[str, FileState], write_order: Mapping[str, int] | None = None
    ) -> None:
        """Stop all commands, empty their temporary folder, and make the copy hold `files`."""
        await self.sandbox.aclose()
        self.copy.sync_to(files, write_order)

    async def run(
        self, command: str, *, workdir: str, timeout_s: float, on_output: Callable[[bytes], None]
    ) -> Exit:
        """Run a shell command. `workdir` is relative to the copy."""
        prepared = await self.sandbox.prepare(command, self._access)
        if prepared.confinement.backend != "bubblewrap":
            # Without mounts in between, a file can be linked elsewhere and written unseen.
            self.copy.stop_watching()
        return await prepared.run(workdir=Path(workdir), timeout_s=timeout_s, on_output=on_output)

    async def aclose(self) -> None:
        """Stop all commands."""
        await self.sandbox.aclose()
        self.copy.stop_watching()


def _check_links(workspace: Path, links: Iterable[str]) -> list[str]:
    """Return the `--link` paths relative to `workspace`, without those inside another one."""
    linked: list[str] = []
    for path in sorted({os.path.relpath(workspace / link, workspace) for link in links}):
        place, top = Path(os.path.normpath(workspace / path)), repository_top(workspace)
        if top not in place.parents:
            raise UsageError(f"--link {path}: the path must be inside {top}")
        if workspace.is_relative_to(place):
            raise UsageError(f"--link {path}: the path must not contain {workspace}")
        if not os.path.exists(workspace / path):
            raise UsageError(f"--link {path}: there is no such path in {workspace}")
        if not any(Path(path).is_relative_to(outer) for outer in linked):
            linked.append(path)
    return linked
