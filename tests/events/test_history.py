from hypothesis import given
from hypothesis import strategies as st

from refold.events.chain import Chain
from refold.events.history import HEAD_CHARS, TAIL_CHARS, Printed


@given(st.lists(st.integers(0, 25_000), max_size=6))
def test_output_has_the_same_ends_however_it_arrived(sizes):
    pieces = [chr(97 + index) * size for index, size in enumerate(sizes)]
    whole, printed = "".join(pieces), Printed()
    for piece in pieces:
        printed = printed.then(piece)

    rest = whole[HEAD_CHARS:]
    assert printed == Printed(whole[:HEAD_CHARS], len(rest[:-TAIL_CHARS]), rest[-TAIL_CHARS:])


def test_a_chain_shares_its_past_and_knows_what_it_grew_from():
    start = Chain().extended("ab")
    left, right = start.extended("cd"), start.then("x")

    assert (list(start), list(left), list(right)) == (list("ab"), list("abcd"), list("abx"))
    assert left.since(start) == ["c", "d"]
    assert left.since(right) is None and start.since(left) is None


def test_a_long_chain_is_compared_and_freed_without_recursion():
    assert Chain().extended(range(300_000)) == Chain().extended(range(300_000))
