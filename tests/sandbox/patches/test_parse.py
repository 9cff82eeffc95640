import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refold.sandbox.patches import PatchError

PATCH = "*** Begin Patch\n*** Update File: f\n@@\n a\n \n-b\n+B\n*** End Patch\n"
SPELLINGS = {
    "plain": PATCH,
    "no final newline": PATCH.rstrip(),
    "space around": f"\n\n  {PATCH}  \n\n",
    "byte order mark": f"\ufeff{PATCH}",
    "crlf": PATCH.replace("\n", "\r\n"),
    "crlf in the hunk alone": PATCH.replace("b\n+B\n", "b\r\n+B\r\n"),
    "heredoc": f"<<EOF\n{PATCH}EOF",
    "quoted heredoc": f"<<'EOF'\n{PATCH}EOF\n",
    "whole command": f'apply_patch <<"PATCH"\n{PATCH}PATCH\n',
    "fence": f"```diff\n{PATCH}```",
    "indented": textwrap.indent(PATCH, "    "),
    "padded markers": PATCH.replace("*** ", "  *** ").replace("Patch\n", "Patch \n"),
    "closed markers": PATCH.replace("Patch\n", "Patch ***\n"),
    "two ends": f"{PATCH}*** End Patch\n",
    "quoted path": PATCH.replace(": f", ": `./f`"),
    "no @@": PATCH.replace("@@\n", ""),
    "blank before the hunk": PATCH.replace("@@", "\n\n@@"),
    "blank after the hunk": PATCH.replace("+B\n", "+B\n\n\n"),
    "empty line as context": PATCH.replace("\n \n", "\n\n"),
    "context without its space": PATCH.replace(" a\n", "a\n"),
    "line numbers": PATCH.replace("@@", "@@ -1,3 +1,3 @@"),
    "wrong line numbers": PATCH.replace("@@", "@@ -120,3 +120,4 @@ def gone():"),
    "ellipsis": PATCH.replace("@@", "@@ ... @@"),
    "closed anchor": PATCH.replace("@@", "@@ a @@"),
    "diff header": PATCH.replace("@@", "--- a/f\n+++ b/f\n@@"),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_what_models_write_means_the_same_edit(project, text):
    project["f"] = "a\n\nb\nc\n"
    project.apply(text, whole=True)

    assert project.contents() == {"f": b"a\n\nB\nc\n"}


def test_a_patch_cut_off_anywhere_is_refused(project):
    project["f"] = "a\n\nb\n"
    for length in range(len("*** Begin Patch"), len(PATCH) - 1):
        said = project.refusal(PATCH[:length], whole=True)
        assert "cut off" in said or "expected" in said


def test_patches_in_a_row_all_apply_unless_one_is_unfinished(project):
    project["f"] = "a\n\nb\n"
    second = "*** Begin Patch\n*** Add File: g\n+g\n*** End Patch\n"
    unfinished = PATCH.removesuffix("*** End Patch\n")

    assert "cut off" in project.refusal(unfinished, whole=True)
    assert "no '*** End Patch'" in project.refusal(unfinished + second, whole=True)
    project.apply(PATCH + second, whole=True)
    assert project.contents() == {"f": b"a\n\nB\n", "g": b"g\n"}


def test_markers_inside_a_file_are_only_text(project):
    text = "*** Begin Patch\n*** Delete File: f\n*** End Patch\n@@\nold\n"
    hunk = textwrap.indent(text, " ").replace(" old\n", "-old\n+*** End Patch")

    assert project.edited(text, hunk) == text.replace("old", "*** End Patch")


@pytest.mark.parametrize(
    ("lines", "content"),
    [
        ("", b""),
        ("+", b"\n"),
        ("+a\n\n+b\n\n", b"a\n\nb\n"),
        ("@@\n+a \n*** End of File", b"a \n"),
        ("+a\r\n+b\r", b"a\r\nb\r\n"),
        ("+a\n\\ No newline at end of file", b"a"),
        ("+a\x0cb\u2028c", "a\x0cb\u2028c\n".encode()),
    ],
)
def test_an_added_file_holds_exactly_its_lines(project, lines, content):
    project.apply(f"*** Add File: new\n{lines}")

    assert project["new"] == content


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("", "names no file"),
        ("*** Rename File: f", "Line 2 of the patch"),
        ("*** Add File: g\n+a\nb", "Line 4 of the patch, 'b'"),
        ("*** Delete File: f\n+a", "nothing may follow"),
        ("*** Update File: f", "no '+' or '-' line"),
        ("*** Update File: f\n@@\n a", "no '+' or '-' line"),
        ("*** Update File: f\n-a\n+b\n*** Move to: g", "out of place"),
        ("*** Update File: f\n-a\n+a", "changes nothing"),
        ("*** Add File: g\n+a\n*** End Patch\n+b", "outside"),
        ("*** Add File: g\n+\0", "NUL"),
        ("*** Add File: g\n+\udc80", "surrogate"),
    ],
)
def test_a_malformed_patch_is_refused_with_the_reason(project, body, said):
    project["f"] = "a\n"

    assert said in project.refusal(body)


def test_text_that_is_no_patch_is_refused(project):
    assert "*** Begin Patch" in project.refusal("Change a to b.", whole=True)
    assert "'@@'" in project.refusal("--- a/f\n+++ b/f\n", whole=True)
    assert "over 5 MB" in project.refusal("*** Add File: g\n+" + "x" * 6_000_000)


FRAGMENTS = [
    *("*** Update File: f", "*** Add File: g", "*** Add File: f/g", "*** Delete File: f"),
    *("*** Move to: g", "*** End of File", "*** End Patch", "*** Begin Patch"),
    *("@@", "@@ a", "@@ z", "@@ -2,0 +3 @@", "@@ -9 +9 @@ b", "\\ No newline at end of file"),
    *("", " ", "-", "+", " a", "-a", "-b", " \tb", "+c", "-z z", "\r"),
]


def test_any_text_gives_a_plan_or_a_refusal(project):
    @settings(max_examples=500)
    @given(st.sampled_from(["", "\n", "a", "a\n b\n\na\n"]), st.lists(st.sampled_from(FRAGMENTS)))
    def check(content, lines):
        project["f"] = content
        try:
            assert project.plan("\n".join(["*** Update File: f", *lines])).changes
        except PatchError as error:
            assert str(error).encode()

    check()
