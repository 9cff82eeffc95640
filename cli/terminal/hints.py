"""The runtime's hints name flags and subcommands. In here, the same things are slash commands.

Those hints are logged, and some are read by the model, so they are reworded only as they are
shown. Text that the command line writes itself takes its words from wording/terms.py instead.
"""

import re

# What is left as `refold ...` works from any shell while the session is open.
_SAME_ARGUMENTS = re.compile(
    r"`refold ((?:login|logout|compact|exclude|undo|redo|doctor|log)(?: [\w-]+)*)`"
)
# Plain text, with enough around a flag that it cannot be part of somebody's command.
# A test fails if one of these is no longer in the source.
PHRASES = {
    "Continue with a new --max-steps": "`/budget 50` allows 50 more",
    "Continue with a new --max-cost": "`/budget $2` allows two dollars more",
    "Give --max-cost again to go on, or use --max-steps in a new session": "`/budget $2` goes on",
    "carry on with --continue": "send a message to go on",
    "Use --model PROVIDER or PROVIDER/MODEL, with one of": "Choose one of",
    "Use --model ": "Use /model ",
    "project is now, or add --force": "project is now",
    "Refused a connection. --allow-host": "Refused a connection. /permissions allow-host",
    "can allow it with --allow-host": "can allow it with /permissions allow-host",
    "Use --sandbox workspace-write, with --network and --writable as needed": (
        "Use `/permissions workspace-write`"
    ),
    ", or pass --trust": "",
    "; --trust does so for one run": "",
    "Export it, or run `refold login": "Run `refold login",
    "`refold demo` needs no key": "",
    "`refold models`": "/model",
    "`refold grants`": "/permissions",
    "`refold trust`": "/trust",
}


def here(hint: str) -> str:
    for phrase, ours in PHRASES.items():
        hint = hint.replace(phrase, ours)
    return _SAME_ARGUMENTS.sub(r"/\1", hint)
