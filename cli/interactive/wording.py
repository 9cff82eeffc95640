"""Times in words, and advice that was written for the command line as it applies in here."""

import re

# Each is tied to its sentence: a flag alone may be part of somebody's command. What is left as
# `refold ...` works from any shell while the session is open.
_HERE = {
    r"Continue with a new --max-steps": "`/budget 50` allows 50 more",
    r"Continue with a new --max-cost": "`/budget $2` allows two dollars more",
    r"Give --max-cost again to go on, or use --max-steps in a new session": "`/budget $2` goes on",
    r"--continue --model NAME": "/model NAME",
    r"Use --model PROVIDER or PROVIDER/MODEL, with one of": "Choose one of",
    r"Use --model ": "Use /model ",
    r"Use --continue to try again": "Send a message to try again",
    r"(use|carry on with) --continue": "send a message to go on",
    r"If that was you, use --keep": "If that was you, keep it",
    r"then again with --uncertain": "then the same move again, and choose them",
    r"(?<=project is now), or add --force": "",
    r"--(allow-host \S+)(?= allows it)": r"`/permissions \1`",
    r"(?<=can allow it with )--(allow-host \S+)": r"`/permissions \1`",
    r"Use --sandbox workspace-write, with .* as needed": "Use `/permissions workspace-write`",
    r", or pass --trust|; --trust does so for one run": "",
    r"Export it, or run `refold login": "Run `refold login",
    r" `refold demo` needs no key": "",
    r"`refold models`": "/model",
    r"`refold grants`": "/permissions",
    r"`refold (login|logout|compact|exclude|redo|undo|doctor|log)((?: [\w-]+)*)`": r"/\1\2",
    r"`refold (trust|mcp)`": r"/\1",
}


def duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.{int(seconds < 10)}f} s"


def here(advice: str) -> str:
    for pattern, replacement in _HERE.items():
        advice = re.sub(pattern, replacement, advice)
    return advice
