"""`mcp`: try the MCP servers that a session in this folder would have."""

import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import click

from refold.cli.arguments import home, json_option, workspace
from refold.cli.output import say, say_json, say_lines, tell, waiting
from refold.cli.present import mcp_text

if TYPE_CHECKING:
    from refold.runtime.features.mcp.servers import Servers
    from refold.runtime.features.mcp.status import Status

T = TypeVar("T")


_trust_option = click.option("--trust", is_flag=True, help="Start this project's servers too.")


@click.group(invoke_without_command=True)
@_trust_option
@json_option
@click.pass_context
def mcp(ctx: click.Context, trust: bool, as_json: bool) -> int:
    """Start the MCP servers, show what each offers, and stop them.

    Exits 1 if one fails or is skipped. In a session, /mcp also restarts one.
    """
    if ctx.invoked_subcommand:
        return 0

    async def list_servers(servers: "Servers") -> "tuple[list[Status], list[str]]":
        await servers.start()
        return [server.status for server in servers], servers.problems

    found, problems = _with_servers(list_servers)
    if as_json:
        say_json({"servers": found, "problems": problems})
    else:
        say_lines(mcp_text.lines(found, problems))
    return int(bool(problems) or any(each.state in ("failed", "skipped") for each in found))


@mcp.command()
@click.argument("server")
@_trust_option
def logs(server: str, trust: bool) -> int:
    """Start one server, and print what it writes to stderr."""

    async def read(servers: "Servers") -> "tuple[Status, str]":
        await servers[server].start()
        return servers[server].status, servers[server].log.text

    status, text = _with_servers(read)
    say(text.rstrip())
    why = status.failure.partition("\n")[0] or "; ".join(status.notes)
    tell(
        ": ".join(filter(None, (status.name, status.state, why))),
        mcp_text.STYLES.get(status.state),
    )
    return int(status.state != "ready")


@mcp.command()
@click.argument("server")
@click.argument("name")
@click.argument("arguments", nargs=-1)
@_trust_option
def prompt(server: str, name: str, arguments: tuple[str, ...], trust: bool) -> None:
    """Print a server's prompt, to pipe into `refold -p -`. ARGUMENTS are NAME=VALUE."""
    say(_with_servers(lambda servers: servers[server].prompt(name, arguments)))


def _with_servers(work: "Callable[[Servers], Awaitable[T]]") -> T:
    import anyio

    from refold.runtime.features.mcp.servers import find
    from refold.runtime.project.project import Project

    ctx = click.get_current_context()
    trust = any(each and each.params.get("trust") for each in (ctx, ctx.parent))
    servers = find(Project.load(home(), workspace(), os.environ, trust=trust))

    async def run() -> T:
        try:
            return await work(servers)
        finally:
            with anyio.CancelScope(shield=True):
                await servers.aclose()

    with waiting("waiting for MCP servers"):
        return anyio.run(run)
