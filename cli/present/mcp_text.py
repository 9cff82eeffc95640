"""Describes MCP servers, for `refold mcp` and `/mcp`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from refold.cli.output import Line, one_line
from refold.cli.present.formatting import counted

if TYPE_CHECKING:
    from refold.runtime.features.mcp.status import Status

_NONE_CONFIGURED = "No MCP server is configured. Add one to .mcp.json, or to your config.toml."
STYLES = {"ready": "green", "failed": "red", "skipped": "yellow"}


def lines(found: "list[Status]", problems: list[str]) -> Iterator[Line]:
    for status in found:
        offers = f", {counted(len(status.tools), 'tool')}" if status.state == "ready" else ""
        yield f"{status.name}: {status.state}{offers}", STYLES.get(status.state)
        yield f"  from {status.source}", "dim"
        yield from ((f"  {line}", None) for line in status.failure.splitlines())
        yield from ((f"  {note}", "yellow") for note in status.notes)
        yield from ((f"  {tool}", None) for tool in status.tools)
        for each in status.prompts:
            yield "  " + one_line(f"prompt {each.name} {each.usage}"), None
    yield from ((problem, "yellow") for problem in problems)
    if not (found or problems):
        yield _NONE_CONFIGURED, None
