import pytest
from hypothesis import given
from hypothesis import strategies as st

EDITS = {
    "crlf": ("a\r\nb\r\n", " a\n-b\n+c\n+d", "a\r\nc\r\nd\r\n"),
    "mixed endings": ("a\nb\r\nc\nd\r\n", " a\n-b\n+B\n c\n+C", "a\nB\r\nc\nC\nd\r\n"),
    "bom, first line replaced": ("\ufeffa\nb\n", "-a\n+A", "\ufeffA\nb\n"),
    "bom, line put first": ("\ufeffa\n", "+A\n a", "\ufeffA\na\n"),
    "bom copied into the patch": ("\ufeffa\n", "-\ufeffa\n+\ufeffA", "\ufeffA\n"),
    "no final newline, edit above": ("a\nb", "-a\n+A\n b", "A\nb"),
    "no final newline, replaced": ("a\r\nb", "-b\n+B", "a\r\nB"),
    "no final newline, appended": ("a\r\nb", " b\n+c", "a\r\nb\r\nc"),
    "no final newline, deleted": ("a\nb", "-b", "a\n"),
    "final newline asked for": ("a", "-a\n\\ No newline at end of file\n+a", "a\n"),
    "final newline declined": ("a\n", "-a\n+a\n\\ No newline at end of file", "a"),
    "makefile tabs": ("x:\n\tcc\n\tld\n", "     cc\n-\tld\n+\tld -s", "x:\n\tcc\n\tld -s\n"),
    "trailing spaces": ("a  \nb\t\nc \n", " a\n-b\n+B \n c", "a  \nB \nc \n"),
    "typography": ("“a” – b\u00a0c\nx\n", ' "a" - b c\n-x\n+y', "“a” – b\u00a0c\ny\n"),
    "other line breaks": ("a\x0cb\rc\u2028d\nx\n", "-x\n+y", "a\x0cb\rc\u2028d\ny\n"),
    "empty file": ("", "+a", "a\n"),
    "emptied file": ("a\n", "-a", ""),
    "a stray tab throughout": ("if a:\n  b\n", " \tif a:\n-\t  b\n+\t  c", "if a:\n  c\n"),
    "a stray tab, deeper line": ("if a:\n", " \tif a:\n+\t  b", "if a:\n  b\n"),
    "a stray tab on old lines": ("\ta\n", "-\t\ta\n+\tb", "\tb\n"),
    "indent lost throughout": ("    a\n    b\n", " a\n-b\n+c\n+\n+d", "    a\n    c\n\n    d\n"),
    "indent lost on old lines": ("    a\n", "-a\n+    b", "    b\n"),
    "a deliberate dedent": ("    a\n", "-    a\n+a", "a\n"),
}


@pytest.mark.parametrize(("content", "hunks", "result"), EDITS.values(), ids=EDITS)
def test_an_edit_keeps_the_files_own_formatting(project, content, hunks, result):
    assert project.edited(content, hunks) == result


LEGACY = [("gbk", "中文注释"), ("shift_jis", "表示ソース"), ("latin-1", "café naïve")]


@pytest.mark.parametrize(("encoding", "words"), LEGACY)
def test_an_ascii_edit_keeps_a_legacy_encoding(project, encoding, words):
    comment = f"# {words}".encode(encoding)
    as_the_model_saw_it = comment.decode(errors="replace")

    result = project.edited(comment + b"\nx = 1\n", f" {as_the_model_saw_it}\n-x = 1\n+x = 2")

    assert result == comment + b"\nx = 2\n"


@pytest.mark.parametrize(("encoding", "words"), LEGACY)
@pytest.mark.parametrize("new", ["é", "\ufffd"])
def test_other_text_is_never_put_in_a_legacy_encoding(project, encoding, words, new):
    assert "not UTF-8" in project.edit_refusal(f"{words}\nx\n".encode(encoding), f"-x\n+{new}")


def test_a_rewrite_never_saves_replacement_characters_over_legacy_text(project):
    project["f"] = "café\n".encode("latin-1")

    assert "would be lost" in project.refusal("*** Delete File: f\n*** Add File: f\n+caf\ufffd")


@pytest.mark.parametrize(
    "content", ["x\n".encode("utf-16"), "x\n".encode("utf-16-be"), "中".encode("utf-16"), b"x\n\0"]
)
def test_utf16_and_binary_files_are_not_edited(project, content):
    assert "binary, UTF-16" in project.edit_refusal(content, "+y")


endings = st.sampled_from([b"\n", b"\r\n"])
noise = st.lists(
    st.tuples(st.binary(max_size=8).map(lambda raw: raw.translate(None, b"\0\n")), endings)
).map(lambda lines: b"".join(b"#" + text + ending for text, ending in lines))


def test_bytes_outside_the_edit_never_change(project):
    @given(
        st.sampled_from([b"", b"\xef\xbb\xbf"]),
        st.tuples(noise, noise, noise),
        st.sampled_from(["it's", "it's  ", "\tit's", "it’s"]),
        endings,
        st.lists(st.text("ab \t+-@*", max_size=4), max_size=3),
        st.sampled_from([b"", b"# unfinished"]),
    )
    def check(bom, around, context, ending, new, tail):
        def file(first, second):
            head = bom + around[0] + context.encode() + ending
            return head + first + around[1] + second + around[2] + tail

        added = "".join(f"\n+{line}" for line in new)
        hunks = f"@@\n it's\n-one{added}\n@@\n-two\n+2"

        result = project.edited(file(b"one" + ending, b"two" + ending), hunks)

        assert result == file(b"".join(line.encode() + ending for line in new), b"2" + ending)

    check()
