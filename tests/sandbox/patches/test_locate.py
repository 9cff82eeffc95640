import pytest

CLASSES = """\
class A:
    def run(self):
        return 1

    def stop(self):
        return 1

class B:
    def run(self):
        return 1

    def stop(
        self,
    ):
        return 1
"""
CHANGE = "-        return 1\n+        return 2"


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("@@ class A:\n@@     def run(self):", 3),
        ("@@ class B:\n@@ def run(self):", 10),
        ("@@ class B\n@@ def stop", 15),
        ("@@ def stop(self):", 6),
        ("@@ def stop(self):\n     def stop(self):", 6),
        ("@@ class B:\n     def run(self):", 10),
        ("@@ -10,1 +10,1 @@", 10),
        ("@@ -99,1 +99,1 @@ def stop(self):", 6),
        ("@@\n     def stop(\n@@", 15),
    ],
)
def test_anchors_and_line_numbers_choose_among_equal_places(project, header, line):
    lines = CLASSES.splitlines(keepends=True)
    lines[line - 1] = "        return 2\n"

    assert project.edited(CLASSES, f"{header}\n{CHANGE}") == "".join(lines)


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [("@@", 3, 6), ("@@ class B:", 10, 15), ("@@ def run(self):", 3, 6), ("@@ -9 +9 @@", 3, 6)],
)
def test_context_that_matches_twice_is_refused_with_both_places(project, header, first, second):
    said = project.edit_refusal(CLASSES, f"{header}\n{CHANGE}")

    assert f"at line {first} and at line {second}" in said
    assert f"{second}|         return 1" in said


PLACES = {
    "exact beats lenient": (" x\nx\n", "-x\n+y", " x\ny\n"),
    "the anchor beats exact": ("a:\n  x \nb:\n  x\n", "@@ a:\n-  x\n+  y", "a:\n  y\nb:\n  x\n"),
    "flat sections": ("[a]\nx\n[b]\nx\n[c]\nx\n", "@@ [b]\n-x\n+y", "[a]\nx\n[b]\ny\n[c]\nx\n"),
    "order decides": ("x\na\nx\n", "-a\n+A\n@@\n-x\n+X", "x\nA\nX\n"),
    "out of order": ("a\nb\n", "-b\n+B\n@@\n-a\n+A", "A\nB\n"),
    "shared context": ("a\nb\nc\n", "-a\n+A\n b\n@@\n b\n-c\n+C", "A\nb\nC\n"),
    "one anchor twice": ("c:\n a\n b\n", "@@ c:\n- a\n+ A\n@@ c:\n- b\n+ B", "c:\n A\n B\n"),
    "against the original": ("a\nb\n", "-a\n+b\n@@\n-b\n+c", "b\nc\n"),
    "end of file": ("x\nx\n", "-x\n+y\n*** End of File", "x\ny\n"),
    "end of file, then blanks": ("x\nx\n\n", "-x\n+y\n*** End of File", "x\ny\n\n"),
    "imagined last line": ("a\n", "-a\n+b\n ", "b\n"),
    "imagined last line, replaced": ("a\n", "-a\n-\n+b\n+", "b\n"),
    "additions go last": ("a\nb\n", "+c", "a\nb\nc\n"),
    "additions follow an anchor": ("a\nb\n", "@@ a\n+c", "a\nc\nb\n"),
    "additions follow a number": ("a\nb\n", "@@ -1,0 +2 @@\n+c", "a\nc\nb\n"),
}


@pytest.mark.parametrize(("content", "hunks", "result"), PLACES.values(), ids=PLACES)
def test_a_hunk_lands_where_it_was_meant(project, content, hunks, result):
    assert project.edited(content, hunks) == result


@pytest.mark.parametrize(
    ("content", "hunks", "said"),
    [
        ("a\n", "@@ gone\n-a", "anchor 'gone'"),
        ("food\nx\n", "@@ foo\n-x", "anchor 'foo'"),
        ("a\nb\nc\n", "@@ c\n-a", "above its '@@' anchor"),
        ("a\nb\n", "-a\n*** End of File", "not the end of the file"),
        ("a\n", "-a\n+b\n@@\n-a\n+c", "an earlier hunk"),
        ("a\na\n", "@@ a\n+b", "more than one place"),
        (" x\n  x\n", "-x", "more than one place"),
        ("x\nx\n\n", "-x\n+y\n", "more than one place"),
        ("", "-a", "Nothing in its 0 lines"),
    ],
)
def test_a_hunk_with_no_certain_place_is_refused(project, content, hunks, said):
    assert said in project.edit_refusal(content, hunks)


@pytest.mark.parametrize("context", ["", " def total(items):\n"])
def test_a_merely_similar_block_is_shown_and_never_edited(project, context):
    content = "pass\n" * 50 + "def total(items):\n    return sum(items) + 1\n" + "pass\n" * 50

    said = project.edit_refusal(content, f"{context}-    return sum(items) + 2\n+    return 0")

    assert "differs at line 52" in said
    assert "52|     return sum(items) + 1" in said


def test_many_identical_lines_are_searched_in_full(project):
    content, run = "x\n" * 100_000 + "y\n" + "x\n" * 100_000, " x\n" * 20_000

    assert "more than one place" in project.edit_refusal(content, f"{run}-x")
    assert "not in the file" in project.edit_refusal(content, f"{run}-z")
    assert project.edited(content, f"{run}-y") == "x\n" * 200_000
    pairs = "a\nb\n" * 50_000
    assert project.edited(f"{pairs}b\n", " a\n b\n" * 5_000 + "-b") == pairs


def test_thousands_of_hunks_land_in_a_long_file(project):
    content = "".join(f"def f{n}():\n    pass\n" for n in range(50_000))
    hunks = "\n".join(f"@@ def f{n}():\n-    pass\n+    return" for n in range(0, 50_000, 10))

    assert project.edited(content, hunks).count("0():\n    return\n") == 5_000


def test_one_huge_line_gives_a_short_answer(project):
    said = project.edit_refusal("word " * 1_000_000, "-" + "word " * 500_000)

    assert len(said) < 1000
