import os

import pytest

from refold.events.store.blobs import BlobStore
from refold.sandbox.files.transaction import write_changes
from refold.sandbox.patches import PatchError, plan_patch


class Project:
    """A real folder to patch. A `body` is a patch without its Begin and End lines."""

    def __init__(self, folder):
        self.root = folder / "work"
        self.root.mkdir()
        self.blobs = BlobStore(folder / "blobs")

    def __setitem__(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)

    def __getitem__(self, name):
        return (self.root / name).read_bytes()

    def contents(self):
        return {
            os.path.relpath(path, self.root): path.is_file() and path.read_bytes()
            for path in self.root.rglob("*")
        }

    def plan(self, body, *, whole=False, **options):
        text = body if whole else f"*** Begin Patch\n{body}\n*** End Patch\n"
        before = self.contents()
        try:
            return plan_patch(text, self.root, self.blobs, **options)
        finally:
            assert self.contents() == before

    def apply(self, body, **options):
        plan = self.plan(body, **options)
        write_changes(self.root, plan.changes, self.blobs)
        return plan

    def refusal(self, body, **options):
        with pytest.raises(PatchError) as refused:
            self.plan(body, **options)
        assert len(str(refused.value).encode()) < 16_000
        return str(refused.value)

    def edited(self, content, hunks):
        self["f"] = content
        self.apply(f"*** Update File: f\n{hunks}")
        return self["f"].decode() if isinstance(content, str) else self["f"]

    def edit_refusal(self, content, hunks):
        self["f"] = content
        return self.refusal(f"*** Update File: f\n{hunks}")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
