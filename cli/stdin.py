"""Reads text that is piped to refold."""

import os
import select

from refold.cli.output import tell

_STDIN = 0
_PATIENCE_S = 3


def piped_text(limit_bytes: int, *, expected: bool) -> str:
    """Read standard input, stopping once it exceeds the limit.

    Scripts often leave a pipe open that nobody writes to. So unless input is `expected`, its
    first byte must come soon.
    """
    chunks, size = [], 0
    try:
        if os.isatty(_STDIN):
            return ""
        told = False
        while size <= limit_bytes:
            if not select.select([_STDIN], [], [], None if told else _PATIENCE_S)[0]:
                if not (expected or size):
                    tell(
                        f"Nothing came on standard input in {_PATIENCE_S} s; going on without it. "
                        "To wait for it, add `-` after the prompt. To skip it, use </dev/null.",
                        "dim",
                    )
                    break
                tell("Waiting for standard input to end…", "dim")
                told = True
            elif chunk := os.read(_STDIN, 2**20):
                chunks.append(chunk)
                size += len(chunk)
            else:
                break
    except OSError:
        return ""  # Standard input is closed.
    return b"".join(chunks).decode("utf-8-sig", "replace")
