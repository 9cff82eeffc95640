"""Markdown as it streams."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from refold.cli.terminal.markdown_stream import MarkdownStream, markdown

PIECES = ["# ", "- ", "1. ", "> ", "```", "```py", "|", "---", "**", "*", "`", "\n", "\r\n", " "]
PIECES += ["word", "中文，", '"""', "[a](b)", "\t", "\x1b[2J", "\\"]


def drawn(text, width=40):
    return [row.plain.rstrip() for row in markdown(text, width)]


@given(st.lists(st.sampled_from(PIECES), max_size=60), st.integers(1, 100))
def test_where_a_stream_is_cut_makes_no_difference_and_no_control_character_gets_out(pieces, width):
    text, whole, streamed, rows = "".join(pieces), MarkdownStream(), MarkdownStream(), []
    for character in text:
        rows += streamed.feed(character, width)
        assert all(row.plain.isprintable() for row in streamed.preview(width))
    rows += streamed.finish(width)

    assert rows == whole.feed(text, width) + whole.finish(width)
    assert all(row.plain.isprintable() for row in rows)


@pytest.mark.parametrize(
    "text",
    ["__init__.py", "a*b*c", "2 * 3 * 4", "snake_case_name", "src/**/*.py", "x[0](y)", "2**3**2"],
)
def test_what_only_looks_like_markup_is_left_alone(text):
    assert drawn(text) == [f"  {text}"]


def test_markup_is_drawn_and_a_link_shows_where_it_leads():
    assert drawn("**注意：**文字 `a_*b*` [docs](http://x.y)") == [
        "  注意：文字 a_*b* docs (http://x.y)"
    ]


def test_chinese_fills_its_lines_and_never_starts_one_with_punctuation():
    text = "用 Python 写的" + "一段很长的文字，" * 20
    rows = drawn(text)

    assert all(36 <= cell_len(row) < 40 for row in rows[:-1])
    assert "".join(row[2:] for row in rows) == text and not any(row[2] == "，" for row in rows)


def test_code_keeps_its_lines_whole_and_a_string_keeps_its_colour_across_them():
    long = "x = " + "1 + " * 40 + "1"
    rows = list(markdown(f'```python\n"""\nif\n"""\nif {long}\n```', 40))

    assert rows[3].plain == f"    if {long}"
    assert [rows[n].spans[0].style for n in (1, 3)] == ["green", "magenta"]


@pytest.mark.parametrize("unit", ["word ", "- item\n", "|a|b|\n", "中"])
@pytest.mark.parametrize("opening", ["", "```python\n"])
def test_little_is_held_back_however_long_a_block_is(opening, unit):
    prose = MarkdownStream()
    prose.feed(opening + unit * 3000, 80)

    assert len(prose.preview(80)) <= 60
