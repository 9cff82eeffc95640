"""One HTML file, with a policy that lets it run its own script and load nothing."""

import hashlib
import html
from base64 import b64encode
from importlib.resources import files
from string import Template
from typing import Any

import msgspec

from refold.cli.output import plain
from refold.events.log.lines import inert

# Joined in this order into one script.
_SCRIPTS = ("dom", "log", "timeline", "search", "summary", "inspector", "main")


def page(session: dict[str, Any]) -> bytes:
    style = _asset("page.css")
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_allowing(script)}; style-src {_allowing(style)}; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    # Without a "<", nothing in the data can end its element or open a comment.
    data = inert(msgspec.json.encode(session)).replace(b"<", b"\\u003c")
    # The data goes in last, as bytes: each copy of it as text could take four times its size.
    body = Template(_asset("page.html")).substitute(script=script, session="\0")
    return _framed(session["summary"]["title"], policy, style, body).replace(b"\0", data)


def static_page(title: str, body: str) -> bytes:
    """`body` is HTML. No script runs in it."""
    style = _asset("static.css")
    policy = f"default-src 'none'; style-src {_allowing(style)}; base-uri 'none'"
    return _framed(title, policy, style, body)


def _framed(title: str, policy: str, style: str, body: str) -> bytes:
    filled = Template(_asset("frame.html")).substitute(
        policy=policy, title=html.escape(plain(title)), style=style, body=body
    )
    return filled.encode(errors="replace")


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")


def _allowing(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
