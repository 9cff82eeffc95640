"""Patches: parsing, placing and writing."""

import re
from pathlib import Path

from refold.events.errors import RefoldError
from refold.events.store.blobs import BlobStore
from refold.sandbox.checkpoints.unified_diff import hunks as diff_hunks
from refold.sandbox.checkpoints.unified_diff import lines_of
from refold.sandbox.files.transaction import write_changes
from refold.sandbox.patches import PatchError, plan_patch
from refold.sandbox.patches.edit import apply_hunks
from refold.sandbox.patches.limits import SearchBudget
from refold.sandbox.patches.parse import parse_patch
from targets import as_text, files_in

_FILES = {
    "work/a": b"def f():\n    one\n    two\n\ndef g():\n    one\n",
    "work/d/b": b"\xef\xbb\xbfone\r\ntwo \xe9\r\nthree",
    "work/.git/config": b"one\n",
    "outside/c": b"one\n",
}
_LINKS = {"work/in": "a", "work/out": "../outside", "work/loop": "loop"}
_HUNKS = [
    "@@ def g():\n-    one\n+    1\n*** End of File",
    "@@ -1,2 +1,2 @@\n one\n-two\n+2\n\\ No newline at end of file",
    "@@\n def f():\n+    zero\n@@\n-  two\n+  three",
]


def patch(data):
    """It stays in the workspace, writes nothing if it is refused, and can be taken back."""
    around = Path("around").resolve()
    for name, content in _FILES.items():
        (around / name).parent.mkdir(parents=True, exist_ok=True)
        (around / name).write_bytes(content)
    for name, target in _LINKS.items():
        (around / name).symlink_to(target)
    work, blobs, before = around / "work", BlobStore(Path("blobs").resolve()), files_in(around)
    try:
        changes = plan_patch(as_text(data), work, blobs).changes
        write_changes(work, changes, blobs)
    except RefoldError:
        assert files_in(around) == before
        return
    for path, _ in files_in(around).items() ^ before.items():
        assert path.is_relative_to(work) and not path.is_relative_to(work / ".git"), path
    write_changes(work, [change.reversed() for change in changes], blobs)
    assert files_in(around) == before


def patch_seeds():
    bodies = [
        f"*** Update File: a\n*** Move to: e/f\n{_HUNKS[0]}\n*** Add File: a\n+new",
        "*** Delete File: d/b\n*** Add File: d/b/c\n+new\n*** Delete File: out",
        f"*** Update File: in\n{_HUNKS[2]}\n*** Update File: d/b\n-one\n+1",
        *(
            f"*** Add File: {path}\n+new"
            for path in ("out/x", "../x", ".git/x", "loop/x", "d/../x")
        ),
    ]
    patches = [f"*** Begin Patch\n{body}\n*** End Patch\n" for body in bodies]
    patches.append(f"```\napply_patch <<'EOF'\n{patches[0]}EOF\n```")
    return map(str.encode, patches)


def edit(data):
    """A file, a line of "=", then hunks. Each line that no hunk removes keeps its bytes."""
    content, _, body = data.partition(b"\n=\n")
    try:
        update = parse_patch(f"*** Begin Patch\n*** Update File: a\n{as_text(body)}\n*** End Patch")
        hunks = update[0].hunks
        edited = apply_hunks(content, hunks, SearchBudget())
    except PatchError:
        return
    old, new = (
        re.findall(rb".*\n|.+", text.removeprefix(b"\xef\xbb\xbf")) for text in (content, edited)
    )
    # The last line may gain or lose its ending.
    old, new = (each[:-1] for each in (old, [*new, b""]))
    removed = sum(len(hunk.signed("-")) for hunk in hunks)
    assert _shared(old, new) >= len(old) - removed - (not edited.endswith(b"\n"))


def _shared(old, new):
    """The length of the longest common subsequence, by bit vectors."""
    places, row = {}, (full := 2 ** len(old) - 1)
    for index, line in enumerate(old):
        places[line] = places.get(line, 0) | 1 << index
    for line in new:
        matched = row & places.get(line, 0)
        row = ((row + matched) | (row - matched)) & full
    return len(old) - row.bit_count()


def edit_seeds():
    contents = (_FILES["work/a"], _FILES["work/d/b"], b"one\r\ntwo\n")
    return [content + b"\n=\n" + hunk.encode() for content in contents for hunk in _HUNKS]


unified_diff = patch  # The same promises hold, and only the seeds differ.


def unified_diff_seeds():
    diffs = [
        f"diff --git a/a b/a\nindex 1..2 100644\n--- a/a\n+++ b/a\n{_HUNKS[2]}\n",
        f'Index: d/b\n====\n--- d/b.orig\t2020\n+++ "d/\\142"\n{_HUNKS[1]}\n',
        "diff --git a/n b/n\nnew file mode 100755\n--- /dev/null\n+++ b/n\n@@ -0,0 +1 @@\n+new\n",
        "diff --git a/a b/e/f\nrename from a\nrename to e/f\n"
        "diff --git a/in b/in\ndeleted file mode 120000\n",
        "```diff\n--- /dev/null\n+++ b/out/x\n@@\n+x\n--- a/../x\n+++ /dev/null\n@@\n-x\n```",
    ]
    return map(str.encode, diffs)


def diff_round_trip(data):
    """Two texts, with a line of "=" between. Their exact diff turns the first into the second."""
    # A patch keeps a file's own line endings and byte order mark, and cannot hold a NUL.
    old, _, new = re.sub("[\r\0\ufeff]", "", as_text(data)).encode().partition(b"\n=\n")
    if old != new:
        diff = b"".join([b"--- a/a\n+++ b/a\n", *diff_hunks(lines_of(old), lines_of(new))])
        [update] = parse_patch(diff.decode())
        assert apply_hunks(old, update.hunks, SearchBudget()) == new


def diff_round_trip_seeds():
    texts = (_FILES["work/a"], b"-- a\n\none\n  one\none\n", b"++ b\n@@\none", b"")
    return [old + b"\n=\n" + new for old in texts for new in texts]
