"""A project, and working trees of it in which commands run in a real sandbox."""

from contextlib import aclosing, asynccontextmanager, closing

from refold.events.store.home import Home
from refold.events.store.manifest import read_manifest
from refold.sandbox.checkpoints.tracker import Tracker
from refold.sandbox.copies.workspace_copy import working_tree
from refold.sandbox.exec import Sandbox
from support.sandboxed import Project


class Source(Project):
    def __init__(self, folder, backend=None):
        super().__init__(folder, backend)
        self.store = Home(self.home)

    def write(self, files):
        for name, text in files.items():
            (path := self.workspace / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755 if text.startswith("#!") else 0o644)

    def covered(self, folder):
        with closing(Tracker(folder, self.store.blobs, self.home)) as tracker:
            return read_manifest(tracker.start(lambda paths: None).manifest, self.store.blobs)

    def contents(self):
        paths = self.workspace.rglob("*")
        return {path: path.is_file() and path.read_bytes() for path in paths}

    @asynccontextmanager
    async def tree(self, folder=".", *, name="one", files=None, **options):
        folder = self.workspace / folder
        files = self.covered(folder) if files is None else files
        async with working_tree(
            self.store, folder, files, self.environment, name=name, **options
        ) as tree:
            sandbox = Sandbox(tree.folder, self.home, name, tree.environment, self.backend)
            async with aclosing(sandbox):
                yield Tree(tree, sandbox)


class Tree:
    def __init__(self, tree, sandbox):
        self.folder, self.linked, self.environment = tree.folder, tree.linked, tree.environment
        self.copy, self._sandbox = tree, sandbox

    async def run(self, command, *, fails=False):
        output = bytearray()
        prepared = await self._sandbox.prepare(command)
        ended = await prepared.run(workdir=self.folder, timeout_s=60, on_output=output.extend)
        assert bool(ended.code) == fails, output.decode()
        return output.decode().strip()
