"""Commands that take the conversation out of the scrollback: /transcript and /copy."""

from itertools import chain

from refold.cli.present import formatting
from refold.cli.present.presenter import branch_items
from refold.cli.terminal import clipboard, entries
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Menu, Option
from refold.cli.terminal.styled_text import label, painted
from refold.events.errors import UsageError
from refold.events.history import Step


async def transcript(app: TerminalApp, argument: str) -> None:
    if app.screen.echoes:  # A dumb terminal cannot page, so print everything.
        for entry in app.transcript.entries:
            app.screen.print(["", *painted(entries.whole(entry, app.screen.width))])
        return
    from refold.cli.terminal.viewer import Viewer

    await Viewer(app.screen, app.transcript).run()


async def copy(app: TerminalApp, argument: str) -> None:
    steps = (item for item in reversed(branch_items(app.session.state)) if isinstance(item, Step))
    answers = (step.reply.text for step in steps if step.reply.text.strip())
    if (text := next(answers, None)) is None:
        raise UsageError("there is no answer to copy yet")
    if argument:
        if argument != "code" and not (argument.isascii() and argument.isdigit()):
            raise UsageError("write /copy, /copy code, or the number of a code block: /copy 2")
        found = next(filter(None, map(code_blocks, chain([text], answers))), [])
        if (index := await _choose_block(app, found, argument)) is None:
            return
        text = found[index][1]
    app.transcript.note(await clipboard.copy(app.screen, text))


def code_blocks(markdown: str) -> list[tuple[str, str]]:
    """Return the language and the code of each fenced block."""
    from markdown_it import MarkdownIt

    fences = (token for token in MarkdownIt().parse(markdown) if token.type == "fence")
    # Without the last newline, so that a shell does not run a command as soon as it is pasted.
    return [(fence.info.strip(), fence.content.removesuffix("\n")) for fence in fences]


async def _choose_block(
    app: TerminalApp, found: list[tuple[str, str]], argument: str
) -> int | None:
    if not found:
        raise UsageError("no answer has a code block")
    if argument != "code":
        if not 1 <= (number := int(argument[:9])) <= len(found):
            blocks = formatting.counted(len(found), "code block")
            raise UsageError(f"the last answer with code has {blocks}")
        return number - 1
    if len(found) == 1:
        return 0
    options = [
        Option(
            label(code), label(f"{language} {formatting.counted(code.count(chr(10)) + 1, 'line')}")
        )
        for language, code in found
    ]
    return await app.screen.choose(Menu("Copy a code block", options))
