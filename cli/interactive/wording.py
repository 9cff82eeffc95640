"""Times in words, and advice that was written for the command line as it applies in here."""

import re

_HERE = {
    r"Continue with a new --max-steps": "`/budget 50` allows 50 more",
    r"Continue with a new --max-cost": "`/budget $2` allows two dollars more",
    r"--continue --model NAME|Use --model PROVIDER or PROVIDER/MODEL": "/model NAME",
    r"Use --continue to try again": "Send a message to try again",
    r"use --continue": "send a message to go on",
    r"If that was you, use --keep": "If that was you, keep that path",
    r" `refold demo` needs no key": "",
    r"`refold models`": "/model",
    r"`refold (login|compact|redo|undo|doctor)( [\w-]+)?`": r"/\1\2",
}


def duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.{int(seconds < 10)}f} s"


def here(advice: str) -> str:
    for pattern, replacement in _HERE.items():
        advice = re.sub(pattern, replacement, advice)
    return advice
