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


@mcp.command()
@click.argument("server")
@_trust_option
def login(server: str, trust: bool) -> int:
    """Log in to a remote server with OAuth, in your browser."""
    from refold.cli.commands.login import open_browser

    async def show(url: str) -> None:
        tell(f"Log in at this address, in a browser on this machine:\n\n{url}\n")
        open_browser(url)

    async def log_in(servers: "Servers") -> "Status":
        await servers[server].login().log_in(show)
        await servers[server].start()
        return servers[server].status

    status = _with_servers(log_in, "waiting for the login", in_place=False)
    say_lines(mcp_text.lines([status], []))
    return int(status.state != "ready")


@mcp.command()
@click.argument("server")
@_trust_option
def logout(server: str, trust: bool) -> None:
    """Delete the tokens of a remote server, and ask it to revoke them."""
    had_tokens = _with_servers(lambda servers: servers[server].login().log_out())
    say(f"Logged out of {server}." if had_tokens else f"You were not logged in to {server}.")


def _with_servers(
    work: "Callable[[Servers], Awaitable[T]]",
    doing: str = "waiting for MCP servers",
    *,
    in_place: bool = True,
) -> T:
    import anyio

    from refold.runtime.features.mcp.servers import find
    from refold.runtime.history.log import load_project

    ctx = click.get_current_context()
    trust = any(each and each.params.get("trust") for each in (ctx, ctx.parent))
    servers = find(load_project(home(), workspace(), os.environ, trust=trust))

    async def run() -> T:
        try:
            return await work(servers)
        finally:
            with anyio.CancelScope(shield=True):
                await servers.aclose()

    with waiting(doing, in_place=in_place):
        return anyio.run(run)
