from itertools import pairwise
from random import Random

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
        (b"a\n", b"a\n\n", b"a\r"),
        (b"a\nb\nc\nd\n", b"a\nb\nours\nc\nd\n", b"a\nd\n"),
        (b"f\n 1\ng\n 2\n", b"f\n 1\ng\n 2\n ours\n", b"f\n 1\n"),
        (b"a\nb\n", b"A\nnew\nb\n", b"a\nnew\nb\n"),
    ],
)
def test_edits_whose_result_is_ambiguous_conflict(base, ours, theirs):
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


ENDING = ["    save()", "    return page"]


def view(name, *body, end=ENDING):
    return ["@login_required", f"def {name}():", f"    load_{name}()", *body, *end, "", ""]


def source(*blocks):
    return "".join(f"{line}\n" for block in blocks for line in block).encode()


@pytest.mark.parametrize("at", range(1, 7))
def test_a_line_added_to_one_of_several_alike_functions_stays_in_it(at):
    one, two, three, four, five = (view(name) for name in "abcde")
    edited = [*four[:at], "    mine()", *four[at:]]

    undone = merge(
        source(one, three, four), source(one, three, edited), source(one, two, three, four, five)
    )

    assert undone in (None, source(one, two, three, edited, five))


def test_undo_keeps_a_users_line_in_its_function_or_conflicts():
    """Every line's true place is known here, so the only right merge is known too."""
    random, merged = Random(14), 0
    for _ in range(3000):
        blocks = [view(f"f{n}", *["    log()"] * random.randrange(3)) for n in range(5)]
        # What each function is in the base and in theirs. The user edits one that is in the base.
        fates = random.choices(["same", "deleted", "added", "edited", "longer"], k=len(blocks))
        chosen = random.randrange(len(blocks))
        fates[chosen] = "same" if fates[chosen] == "added" else fates[chosen]
        if {"added", "deleted"} in map(set, pairwise(fates)):
            continue  # That cannot be told from renaming a function.
        at = random.randrange(len(blocks[chosen]) - 1)
        base, ours, theirs, expected = [], [], [], []
        for n, (block, fate) in enumerate(zip(blocks, fates, strict=True)):
            for row, line in enumerate(block):
                if (n, row) == (chosen, at):
                    ours.append("    mine()")
                    expected.append("    mine()")
                if fate != "added":
                    base.append(line)
                    ours.append(line)
                new = {"edited": [f"    new{n}()"], "longer": [line, f"    new{n}()"]}
                new = [] if fate == "deleted" else new.get(fate, [line]) if row == 2 else [line]
                theirs += new
                expected += new

        result = merge(source(base), source(ours), source(theirs))

        assert result in (None, source(expected)), (fates, chosen, at)
        merged += result is not None
    assert merged > 1000


def test_a_line_next_to_a_block_that_was_moved_is_a_conflict():
    assert merge(b"a\nb\nc\n", b"a\nmine\nb\nc\n", b"b\nc\na\n") is None


def test_force_drops_a_line_whose_place_is_in_doubt_and_keeps_the_others():
    base, theirs = b"a\nb\nend\n", b"a\nb\nend\nc\nend\n"
    ours = b"A\nb\nend\nmine\n"

    assert merge(base, ours, theirs) is None
    assert merge(base, ours, theirs, force=True) == b"A\nb\nend\nc\nend\n"


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "merged"),
    [
        ("f } _ g }", "f } _ g } _ mine }", "f }", "f } _ mine }"),
        ("f _ g _ h", "f _ g _ mine _ h", "f _ h", "f _ mine _ h"),
        ("f _ h", "f mine _ h", "f _ g _ h", "f mine _ g _ h"),
        ("f _ h", "f _ mine h", "f _ g _ h", "f _ g _ mine h"),
        ("f x } _ h }", "f mine } _ h }", "f x } _ g } _ h }", "f mine } _ g } _ h }"),
    ],
)
def test_repeated_braces_and_blank_lines_alone_cause_no_conflict(base, ours, theirs, merged):
    base, ours, theirs, merged = (
        source([word.strip("_") for word in text.split()]) for text in (base, ours, theirs, merged)
    )

    assert merge(base, ours, theirs) == merged
