"""`memory`: saves and lists facts that are recalled in later sessions."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from refold.cli.actions.arguments import click_options
from refold.cli.actions.project import SaveArguments, save_memory
from refold.cli.arguments import json_option, workspace
from refold.cli.output import agrees, can_ask, say, say_json, tell, waiting
from refold.cli.present import memory_text
from refold.events.errors import RefoldError, UsageError

if TYPE_CHECKING:
    from refold.runtime.features.memory.storage import Memory
    from refold.runtime.features.memory.store import Memories


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def memory(ctx: click.Context, as_json: bool) -> None:
    """Keep facts that are recalled in later sessions."""
    if not ctx.invoked_subcommand:
        ctx.invoke(list_, as_json=as_json)
    elif as_json:
        ctx.default_map = {ctx.invoked_subcommand: {"as_json": True}}


@memory.command()
@click.argument("text", nargs=-1, required=True)
@click_options(SaveArguments)
@json_option
def add(text: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Save a fact."""
    memories = _memories()
    with waiting("saving"):
        added = save_memory(memories, SaveArguments(" ".join(text), **options))
    _show(added, as_json, memory_text.saved(added))
    _warn(memories)


@memory.command("list")
@click.option("--all", "everywhere", is_flag=True, help="Other projects' too.")
@json_option
def list_(everywhere: bool, as_json: bool) -> None:
    """List your own memories and this project's."""
    memories = _memories()
    found = memory_text.by_project(memories.all(everywhere=everywhere))
    _show_list(found, as_json, memory_text.NONE_YET.format("refold memory add"))
    _warn(memories)


@memory.command()
@click.argument("query", nargs=-1, required=True)
@click.option("-n", "--limit", type=click.IntRange(1), default=10, metavar="N", help="Default: 10.")
@json_option
def search(query: tuple[str, ...], limit: int, as_json: bool) -> None:
    """Find memories by their words, the best first."""
    memories = _memories()
    with waiting("indexing"):
        found = memories.search(" ".join(query), limit)
    _show_list(found, as_json, memory_text.NO_MATCH)
    _warn(memories)


@memory.command()
@click.argument("ids", nargs=-1, metavar="ID...")
@click.option("--all-of", type=click.Choice(["project", "user"]), help="All of these, not by id.")
@json_option
def forget(ids: tuple[str, ...], all_of: str | None, as_json: bool) -> None:
    """Remove memories for good."""
    if bool(ids) == bool(all_of):
        raise UsageError("give ids from `refold memory list`, or else --all-of project or user")
    memories = _memories()
    if all_of:
        ids = tuple(m.id for m in memories.all() if (m.project is None) == (all_of == "user"))
        if (
            ids
            and can_ask()
            and not agrees(f"Forget {memory_text.count(len(ids))}? This cannot be undone.")
        ):
            raise RefoldError("nothing was changed")
    with waiting("forgetting"):
        gone = memories.forget(*ids)
    _show(gone, as_json, memory_text.forgot(gone))
    _warn(memories)


@memory.command()
@click.argument("old", type=click.Path(path_type=Path))
@json_option
def move(old: Path, as_json: bool) -> None:
    """Bring a project's memories here from OLD, where its folder was."""
    memories = _memories()
    with waiting("moving"):
        moved = memories.move(workspace() / old)
    _show(moved, as_json, f"Moved {memory_text.count(len(moved))} to {memories.project}.")


@memory.command("import")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@json_option
def import_(file: Path | None, as_json: bool) -> None:
    """Add PaiCLI's memories, from FILE or from where it keeps them."""
    from refold.runtime.features.memory import paicli

    path = workspace() / (file or Path(paicli.USUAL_PLACE).expanduser())
    with waiting("importing"):
        done = paicli.import_file(_memories(), path)
    if as_json:
        say_json(done)
        return
    for reason in done.skipped:
        tell(f"Skipped {reason}", "yellow")
    added = memory_text.count(done.added)
    say(f"Added {added}; {done.known:,} known, {len(done.skipped):,} skipped.")


def _memories() -> "Memories":
    from refold.runtime.features.memory.store import Memories

    return Memories(workspace())


def _show(result: object, as_json: bool, text: str) -> None:
    if as_json:
        say_json(result)
    else:
        say(text)


def _show_list(found: "list[Memory]", as_json: bool, if_none: str) -> None:
    if found or as_json:
        _show(found, as_json, memory_text.listing(found))
    else:
        tell(if_none)


def _warn(memories: "Memories") -> None:
    with waiting("indexing"):
        for warning in memories.warnings():
            tell(warning, "yellow")
