"""Patches that are not quite in the format, but have one clear meaning."""

import os

import pytest

CLASSES = """\
class A:
    def run(self, ctx):
        return 1

class B:
    def run(self, ctx: Context) -> int:
        return 1

    def stop(self):
        return 2
"""
HUNK = "-        return 1\n+        return 9"


@pytest.mark.parametrize(
    "anchors",
    [
        "@@ class B:\n@@ def run(self, ctx):",
        "@@ class B(Base):\n@@     def run(self, ctx: Context) -> int:",
        "@@ class B:\n@@ async def run(ctx):",
    ],
)
def test_an_anchor_may_get_a_signature_wrong(project, anchors):
    expected = CLASSES.replace("int:\n        return 1", "int:\n        return 9")
    assert project.edited(CLASSES, f"{anchors}\n{HUNK}") == expected


@pytest.mark.parametrize(
    ("hunks", "said"),
    [
        (f"@@ def run(self):\n{HUNK}", "more than one place"),
        (f"@@ def walk(self):\n{HUNK}", "anchor"),
        ("@@ def run(self):\n-        return 2\n+        return 9", "anchor"),
    ],
)
def test_a_rough_anchor_never_picks_another_function(project, hunks, said):
    assert said in project.edit_refusal(CLASSES, hunks)


@pytest.mark.parametrize(
    ("content", "hunks", "result"),
    [
        ("a\n\nb\n\nc\n", " a\n-b\n+B\n c", "a\n\nB\n\nc\n"),
        ("a\n\nb\nc\n", " a\n b\n+x\n c", "a\n\nb\nx\nc\n"),
        ("a\n\nb\nc\n", "-a\n-b\n+x\n c", "x\nc\n"),
        ("a\nb\n", " a\n \n-b\n+B", "a\nB\n"),
        ("a\n\n\nb\n", " a\n \n-b\n+B", "a\n\n\nB\n"),
        ("a\r\n \r\nb\r\n", " a\n-b\n+B", "a\r\n \r\nB\r\n"),
    ],
)
def test_context_may_get_blank_lines_wrong(project, content, hunks, result):
    assert project.edited(content, hunks) == result


def test_spaces_written_for_a_files_tabs_become_tabs(project):
    hunk = " a {\n     b\n+    c {\n+        d\n+    }"
    assert project.edited("a {\n\tb\n}\n", hunk) == "a {\n\tb\n\tc {\n\t\td\n\t}\n}\n"


def test_a_missing_blank_line_is_named_if_it_matters(project):
    assert "the blank line 2" in project.edit_refusal("a\n\nb\n", " a\n+x\n b")
    assert "more than one place" in project.edit_refusal("a\n\nb\na\n\nb\n", " a\n-b")


DIFF = "--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n a\n-b\n+B\n"
SPELLINGS = {
    "plain": DIFF,
    "git": f"diff --git a/f b/f\nindex 1234567..89abcde 100644\n{DIFF}",
    "no prefixes": DIFF.replace("a/f", "f").replace("b/f", "f"),
    "diff -u": DIFF.replace("a/f", "f.orig\t2026-01-01 10:00").replace("b/f", "f\t2026-01-02"),
    "wrong counts": DIFF.replace("-1,2 +1,2", "-7,9 +7,1"),
    "no numbers": DIFF.replace("@@ -1,2 +1,2 @@", "@@"),
    "fenced": f"```diff\n{DIFF}```\n",
    "crlf": DIFF.replace("\n", "\r\n"),
    "between markers": f"*** Begin Patch\n{DIFF}*** End Patch",
    "no first marker": "*** Update File: f\n-b\n+B\n*** End Patch",
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_a_unified_diff_is_applied(project, text):
    project["f"] = "a\nb\n"
    project.apply(text, whole=True)
    assert project.contents() == {"f": b"a\nB\n"}


def test_a_wrong_count_does_not_hide_the_next_file(project):
    project["f"] = project["g"] = "a\nb\n"
    project.apply(DIFF.replace("1,2", "1,3") + DIFF.replace("/f", "/g"), whole=True)
    assert project.contents() == {"f": b"a\nB\n", "g": b"a\nB\n"}


def test_what_git_diff_prints_gives_the_same_files(project, user):
    before = {"edit.sql": "a\n-- x\n", "gone": "x\n", "old name": "1\n2\n3\n", "é.txt": "no end"}
    after = {"edit.sql": "a\n++ y\n", "new name": "1\n2\n3\n", "é.txt": "end\n", "run": "go"}
    after |= {"empty": ""}
    user.git("init", "-q")
    for name, content in before.items():
        project[name] = content
        user.write(name, content)
    user.git("add", "-A")
    user.git("commit", "-qm", "first")
    user.git("rm", "-q", "gone", "old name")
    for name, content in after.items():
        user.write(name, content)
    (user.project / "run").chmod(0o755)
    user.git("add", "-A")

    project.apply(user.git("diff", "--cached", "-M"), whole=True)

    assert project.contents() == {name: content.encode() for name, content in after.items()}
    assert os.access(project.root / "run", os.X_OK)


@pytest.mark.parametrize("line", ["old mode 100644", "GIT binary patch", "copy from g"])
def test_a_part_of_a_diff_that_cannot_be_applied_refuses_all_of_it(project, line):
    project["f"] = "a\nb\n"
    assert line in project.refusal(f"diff --git a/f b/f\n{line}\n{DIFF}", whole=True)


@pytest.mark.parametrize(
    ("content", "section", "result"),
    [
        ("x = old(1)\n", "Replace In File: f\n-old\n+new", "x = new(1)\n"),
        ("a b\nc d\n", "Replace In File: f\n-b\n-c\n+-", "a - d\n"),
        ("a\r\nb\r\n", "Replace In File: f\n-a\n-b\n+a\n+x\n+b", "a\r\nx\r\nb\r\n"),
        ("a  \nb\n", "Replace In File: f\n-a\n-b\n+c", "c\n"),
        ("a a\n", "Replace All In File: f\n-a\n+b", "b b\n"),
        ("old\n", "Write File: f\n+new", "new\n"),
    ],
)
def test_text_is_replaced_as_other_agents_edit_tools_do(project, content, section, result):
    project["f"] = content
    project.apply(f"*** {section}")
    assert project["f"] == result.encode()


def test_text_in_two_places_is_not_replaced(project):
    project["f"] = "a\nb a\n"
    assert "at line 1 and at line 2" in project.refusal("*** Replace In File: f\n-a\n+b")
