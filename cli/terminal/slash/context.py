"""/context: shows what fills the context window."""

from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from refold.cli.present import formatting
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.styled_text import ACCENT, cropped, label
from refold.events import types as ev
from refold.events.conversation import fixed_tokens
from refold.events.history import Item, Step, Summary, estimate_tokens, weight
from refold.events.state import COMPACT_SHARE
from refold.events.values import Reasoning, ToolCall

_BAR_CELLS, _LARGEST = 24, 3


async def context(app: TerminalApp, argument: str) -> None:
    state = app.session.state
    pieces = [piece for item in state.conversation.context for piece in _pieces(item)]
    sizes = Counter({"instructions and tools": fixed_tokens(state)})
    for tokens, kind, _, _ in pieces:
        sizes[kind] += tokens
    used = state.conversation.tokens
    scale = used / sizes.total()  # Scale our estimates so that they add up to the real count.
    title = f"  {used:,} of {state.window:,} tokens ({used / max(state.window, 1):.0%})"
    rows = [Text.assemble((title, "bold"), (f", compacted at {COMPACT_SHARE:.0%}", "dim")), Text()]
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
    app.transcript.show(lambda width: [cropped(row.copy(), width) for row in rows])


def _pieces(item: Item) -> Iterator[tuple[int, str, int, str]]:
    """Yield the tokens, kind, event number and description of each part of an item."""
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
    for call, result in zip(item.calls, item.results, strict=True):
        yield estimate_tokens(result.text), "results", result.finished.seq, formatting.call(call)
