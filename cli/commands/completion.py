"""`completion`: prints the script for shell completion."""

import click

from refold.cli.options import COMPLETION_VARIABLE
from refold.cli.output import say


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a script that completes refold's command line.

    \b
    bash, zsh: eval "$(refold completion bash)"
    fish:      refold completion fish | source
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    say(completer(ctx.find_root().command, {}, "refold", COMPLETION_VARIABLE).source())
