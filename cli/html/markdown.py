"""Parses Markdown into a tree of safe elements, so that the page never has to parse HTML."""

import re
from collections.abc import Iterable
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

Node = str | list[Any]  # Text, or [tag, properties, *children].

_CHARACTERS_MAX = 100_000  # A longer text is shown as it was written.
_FOLLOWABLE = re.compile("https?://|mailto:", re.IGNORECASE)
_parser = MarkdownIt("js-default", {"maxNesting": 20})  # HTML in the text stays text.


def tree(text: str) -> list[Node]:
    if len(text) > _CHARACTERS_MAX:
        return [["pre", {}, text]]
    tokens = _parser.parse(text)
    # The parser drops what is nested too deeply.
    if any(token.level >= _parser.options.maxNesting - 1 for token in tokens):
        return [["pre", {}, text]]
    return _nested(tokens)


def _nested(tokens: Iterable[Token]) -> list[Node]:
    open_nodes: list[list[Any]] = [[]]
    for token in tokens:
        if token.hidden:
            continue
        if token.nesting > 0:
            # Emphasis can nest without limit, and neither JSON nor the page can follow that far.
            node = _opening(token) if len(open_nodes) < 20 else None
            if node:
                open_nodes[-1].append(node)
            open_nodes.append(node or open_nodes[-1])
        elif token.nesting < 0:
            open_nodes.pop()
        else:
            open_nodes[-1] += _leaves(token)
    return open_nodes[0]


def _opening(token: Token) -> list[Any]:
    if token.tag == "a":
        return _link(str(token.attrs["href"]))
    return [token.tag, {"start": token.attrs["start"]} if "start" in token.attrs else {}]


def _link(target: str) -> list[Any]:
    if _FOLLOWABLE.match(target):
        return ["a", {"href": target, "title": target, "rel": "noreferrer", "target": "_blank"}]
    return ["span", {"title": target}]


def _leaves(token: Token) -> list[Node]:
    match token.type:
        case "inline":
            return _nested(token.children or ())
        case "fence" | "code_block":
            return [["pre", {"tabIndex": 0}, token.content]]
        case "code_inline":
            return [["code", {}, token.content]]
        case "softbreak" | "hardbreak" | "hr":
            return [[token.tag, {}]]
        case "image":  # Shown as a link, because the page must not load anything.
            return [[*_link(str(token.attrs["src"])), f"[image: {token.content}]"]]
    return [token.content]
