"""The presenter's records are the same for a live session and for a resumed one."""

import pytest

from refold.cli.present import records as view
from refold.cli.present.diffs import FileDiff
from refold.cli.present.presenter import Presenter, branch_records
from refold.events.log.reader import LogReader
from refold.events.views.audit import walk
from support.scripted_provider import Patch, Reply
from support.user import DONE, shell


def finished_calls(records):
    return [
        (call.id, call.kind, call.severity, [c.path for c in call.edits + call.side_effects])
        for call in records
        if isinstance(call, view.Call) and call.result
    ]


def test_a_call_is_joined_with_its_result_and_files_live_and_after_a_resume(user):
    patch = Patch("*** Begin Patch\n*** Add File: a.txt\n+a\n*** End Patch")
    user.work("Go.", [Reply(calls=[patch]), shell("touch b.txt; exit 3"), shell("true"), DONE])
    history, presenter = list(walk(LogReader(user.log), user.log)), Presenter()

    live = finished_calls(r for event, state in history for r in presenter.present(event, state))

    assert [call[1:] for call in live] == [
        ("edit", "success", ["a.txt"]),
        ("execute", "error", ["b.txt"]),
        ("execute", "success", []),
    ]
    assert len({call[0] for call in live}) == 3
    assert finished_calls(branch_records(history[-1][1])) == live


HEADER = "diff --git a/f b/f\n"
DELETED = f"{HEADER}deleted file mode 100644\n--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-old\n"
LINKED = f"{HEADER}new file mode 120000\n--- /dev/null\n+++ b/f\n@@ -0,0 +1 @@\n+target\n"


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        (DELETED, ("deleted", 0, 1, False)),
        (LINKED, ("added", 1, 0, False)),
        (DELETED + LINKED, ("modified", 1, 1, False)),
        (f"{HEADER}--- a/f\n+++ b/f\n@@ -1 +1 @@\n--- a/f\n+++ b/f\n", ("modified", 1, 1, False)),
        (f"{HEADER}Binary files a/f and b/f differ\n", ("modified", 0, 0, True)),
    ],
)
def test_a_diff_counts_only_the_lines_of_its_hunks(patch, expected):
    diff = FileDiff.parse("f", patch)
    assert (diff.status, diff.added, diff.removed, diff.binary) == expected
