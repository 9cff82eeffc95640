"""Checks a user's prompt before any work is done for it."""

from collections.abc import Iterable

from refold.events.errors import UsageError
from refold.runtime.session.feature import Plugin, command_in

MAX_PROMPT_BYTES = 4 * 2**20


def check_prompt(text: str, plugins: Iterable[Plugin] = ()) -> None:
    """Raise UsageError for a prompt that is empty, too long, or a command without its task."""
    if not text.strip():
        raise UsageError('the prompt is empty. Give one, as in: refold -p "fix the failing test"')
    if command_in(text, plugins) and len(text.split()) == 1:
        raise UsageError(f"name the task, as in: {text.strip()} add a --verbose flag")
    if len(text.encode(errors="replace")) > MAX_PROMPT_BYTES:
        raise UsageError("the prompt is over 4 MB. Put the text in a file, and name the file")
