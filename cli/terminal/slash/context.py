"""The context window: /context and /compact."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.text import Text

from refold.cli.present import formatting
from refold.cli.terminal.styled_text import ACCENT, cropped, label
from refold.events import types as ev
from refold.events.conversation import fixed_tokens
from refold.events.errors import UsageError
from refold.events.history import Item, Step, Summary, estimate_tokens, weight
from refold.events.state import CROWDED_SHARE
from refold.events.values import Reasoning, ToolCall

if TYPE_CHECKING:
    from refold.cli.terminal.app import TerminalApp

_BAR_CELLS, _LARGEST = 24, 3


async def context(app: "TerminalApp", argument: str) -> None:
    state, width = app.session.state, app.screen.width
    pieces = [piece for item in state.conversation.context for piece in _pieces(item)]
    sizes = Counter({"instructions and tools": fixed_tokens(state)})
    for tokens, kind, _, _ in pieces:
        sizes[kind] += tokens
    used = state.conversation.tokens
    scale = used / sizes.total()  # The provider's count, shared out by our estimates.
    title = f"  {used:,} of {state.window:,} tokens ({used / max(state.window, 1):.0%})"
    rows = [Text.assemble((title, "bold"), (f", compacted at {CROWDED_SHARE:.0%}", "dim")), Text()]
    for kind, tokens in sizes.most_common():
        bar = "■" * round(_BAR_CELLS * tokens / sizes.total())
        rows.append(Text.assemble(f"  {kind:<23}{round(tokens * scale):>9,}  ", (bar, ACCENT)))
    if largest := sorted(pieces, reverse=True)[:_LARGEST]:
        rows += [
            Text(),
            Text("  The largest. The split is an estimate; /exclude N drops one.", "dim"),
        ]
    for tokens, _, seq, text in largest:
        rows.append(Text.assemble(f"  event {seq:<17}{round(tokens * scale):>9,}  ", label(text)))
    app.transcript.show([cropped(row, width) for row in rows])


async def compact(app: "TerminalApp", argument: str) -> None:
    app.start(lambda: app.session.compact(argument))


async def exclude(app: "TerminalApp", argument: str) -> None:
    if not (argument.isascii() and argument.isdigit() and len(argument) < 12):
        raise UsageError("give an event's number. /context and /log show them")
    await app.session.exclude(int(argument))
    app.transcript.note(f"Event {argument} is out of the context. /undo puts it back.")


def _pieces(item: Item) -> Iterator[tuple[int, str, int, str]]:
    """Each with its tokens, its kind, its event and some words for it."""
    if not isinstance(item, Step):
        own = "your prompts" if isinstance(item, ev.UserMessage) else "notes to the model"
        yield weight(item), "summary" if isinstance(item, Summary) else own, item.seq, item.text
        return
    for part in item.reply.parts:
        if isinstance(part, ToolCall):
            yield estimate_tokens(part.arguments), "calls", item.seq, formatting.call(part)
        else:
            kind = "reasoning" if isinstance(part, Reasoning) else "answers"
            yield estimate_tokens(part.text), kind, item.seq, part.text
    for call, result in zip(item.reply.calls, item.results, strict=True):
        yield estimate_tokens(result.text), "results", result.finished.seq, formatting.call(call)
