import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.sandbox.checkpoints.merge import matching_lines, merge

texts = st.lists(st.sampled_from([b"a\n", b"b\n", b"c\r\n", b"\n", b"\xff"])).map(b"".join)


@given(texts, texts)
def test_an_edit_on_one_side_or_the_same_on_both_is_taken_exactly(base, edited):
    assert merge(base, base, edited) == merge(base, edited, base) == edited
    assert merge(base, edited, edited) == edited


@given(texts, texts, texts)
def test_it_does_not_matter_which_side_is_which(base, ours, theirs):
    assert merge(base, ours, theirs) == merge(base, theirs, ours)
    assert merge(base, ours, theirs, force=True) is not None


@given(texts, texts)
def test_matching_lines_are_equal_and_in_order(old, new):
    old, new = old.splitlines(), new.splitlines()

    pairs = matching_lines(old, new)

    assert all(old[i] == new[j] for i, j in pairs)
    assert [j for _, j in pairs] == sorted({j for _, j in pairs})
    assert len({i for i, _ in pairs}) == len(pairs)


@given(st.lists(st.tuples(st.sampled_from(["ours", "theirs", ""]), st.integers(0, 2))))
def test_edits_to_different_lines_all_land(edits):
    def version(*sides):
        return "".join(
            f"{side} {n}\n" * copies if side in sides else f"line {n}\n"
            for n, (side, copies) in enumerate(edits)
        ).encode()

    assert merge(version(), version("ours"), version("theirs")) == version("ours", "theirs")


@pytest.mark.parametrize(
    ("base", "ours", "theirs"),
    [
        (b"a\n", b"a\nours\n", b"a\ntheirs\n"),
        (b"a\n", b"a\nours\n", b"a"),
        (b"a\nb\nc\nd\n", b"a\nb\nours\nc\nd\n", b"a\nd\n"),
        (b"a\nb\n", b"A\nnew\nb\n", b"a\nnew\nb\n"),
    ],
)
def test_edits_whose_result_is_in_doubt_clash(base, ours, theirs):
    assert merge(base, ours, theirs) is None


def test_force_gives_up_only_the_edits_that_clash():
    assert merge(b"a\nb\nc\n", b"1\nb\n3\n", b"A\nb\nc\n", force=True) == b"A\nb\n3\n"


def test_a_large_file_changed_throughout_merges():
    base = b"".join(b"line %d\n\n" % n for n in range(30_000))
    ours, theirs = base.replace(b"3\n", b"three\n"), base.replace(b"7\n", b"seven\n")

    assert merge(base, ours, theirs) == ours.replace(b"7\n", b"seven\n")


@pytest.mark.parametrize("rows", [30, 300, 20_000])
@pytest.mark.parametrize("period", [1, 2, 7])
def test_edits_among_lines_that_all_repeat_land_on_their_own_rows(rows, period):
    def version(edits):
        return b"".join(edits.get(n, b"%d\n" % (n % period)) for n in range(rows))

    ours, theirs = {rows // 2: b"ours\n"}, {3: b"x\n", rows // 3: b"x\n", rows - 4: b"x\n"}

    assert merge(version({}), version(ours), version(theirs)) == version(ours | theirs)
    assert merge(version(theirs), version(ours | theirs), version({})) == version(ours)
