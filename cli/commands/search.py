"""`search`, `graph` and `index`: code search from the command line."""

from typing import TYPE_CHECKING

import click

from refold.cli.arguments import json_option, workspace
from refold.cli.output import STDERR, is_terminal, say, say_json, say_lines, show_status, tell

if TYPE_CHECKING:
    from refold.runtime.features.search.code_index import CodeIndex
    from refold.runtime.features.search.progress import Progress
    from refold.runtime.features.search.results import Graph, Results

_trust_option = click.option("--trust", is_flag=True, help="Trust this project's settings.")


@click.command()
@click.argument("query", nargs=-1, required=True)
@click.option("-n", "--limit", type=int, default=10, show_default=True, help="At most 50.")
@_trust_option
@json_option
def search(query: tuple[str, ...], limit: int, trust: bool, as_json: bool) -> None:
    """Find code by what it does, or by its name."""
    with _opened(trust) as code:
        _show(code.search(" ".join(query), limit, _progress()), as_json)


@click.command()
@click.argument("name")
@click.option(
    "-n", "--limit", type=click.IntRange(1), default=50, show_default=True, help="For each list."
)
@json_option
def graph(name: str, limit: int, as_json: bool) -> None:
    """Show a name's definitions, callers and subclasses.

    It matches by name alone: types and imports are not resolved.
    """
    with _opened(trust=False) as code:
        _show(code.graph(name, limit, _progress()), as_json)


@click.command()
@_trust_option
@json_option
def index(trust: bool, as_json: bool) -> None:
    """Finish the search index now, embeddings included.

    Searching builds and updates it too, but does not wait for embeddings.
    """
    from refold.cli.present.formatting import counted

    with _opened(trust) as code:
        built = code.build(_progress())
    if as_json:
        say_json(built)
        return
    size = f"{counted(built['chunks'], 'chunk')} in {counted(built['files'], 'file')}"
    say(f"{size}, {'with' if built['embedded'] else 'without'} embeddings.")


def _opened(trust: bool) -> "CodeIndex":
    from refold.runtime.features.search.code_index import CodeIndex

    code = CodeIndex.open(workspace(), trust=trust)
    for warning in code.warnings:
        tell(warning, "yellow")
    return code


def _progress() -> "Progress":
    from refold.runtime.features.search.progress import Progress

    show = show_status if is_terminal(STDERR) else tell
    return Progress(lambda activity: show(f"{activity}…"))


def _show(found: "Results | Graph", as_json: bool) -> None:
    if as_json:
        say_json(found)
    else:
        say_lines(found.lines())
