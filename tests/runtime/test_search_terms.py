import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.runtime.search_terms import MAX_QUERY_TERMS, TOKENIZER, indexed, match_any, query_terms


def finds(query, text):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(f"CREATE VIRTUAL TABLE t USING fts5(body, tokenize='{TOKENIZER}')")
        db.execute("INSERT INTO t VALUES (?)", [indexed(text)])
        return bool(db.execute("SELECT 1 FROM t WHERE t MATCH ?", [match_any(query)]).fetchall())


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("server", "class HTTPServerError"),
        ("urls", "parseURLs()"),
        ("readfile", "def read_file():"),
        ("retrying", "max_retries = 3"),
        ("cafe", "Café"),
        ("密码在哪里校验", "# 校验用户的密码"),
        ("猫", "我的猫叫小白"),
        ("pnpm", "这个项目用ｐｎｐｍ安装"),
        ("the", "the end"),
    ],
)
def test_words_are_found_inside_identifiers_and_unspaced_text(query, text):
    assert finds(query, text)


@pytest.mark.parametrize("query", ["", "*", '"', "where is the dog", "ca*", "NOT dog", "数据库"])
def test_stop_words_and_operators_match_nothing(query):
    assert not finds(query, "the cat is 一只猫")


@given(st.text())
def test_any_text_is_a_valid_query(text):
    assert finds(f"needle {text}", "needle")


def test_a_long_query_is_cut():
    assert len(query_terms(" ".join(f"w{n}" for n in range(1000)))) == MAX_QUERY_TERMS
