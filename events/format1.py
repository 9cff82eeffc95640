"""Recovers facts that logs of format 1 recorded only in the wording of a message.

The texts here are what refold 0.1.0 wrote. Never change them, even if today's messages change.
"""

from refold.events.types import PromptOrigin, ToolFinished, UserMessage

_STALE_REFUSAL = "Error: Someone else has changed "
_OFFLINE_HINTS = ("The sandbox has no network", "The sandbox reaches only the allowed hosts")
_OPENINGS: dict[PromptOrigin, str] = {
    "plan_accepted": "The plan is accepted. Carry it out.",
    "review": "A reviewer has sent your work back. Put it right, and report again.",
}


def origin_of(message: UserMessage) -> PromptOrigin:
    """Return the message's `origin`, in a log of any format."""
    if message.origin != "user":
        return message.origin
    return next((name for name, text in _OPENINGS.items() if message.text.startswith(text)), "user")


def needed_network(finished: ToolFinished) -> bool:
    """Return whether a command failed because the sandbox kept it off the network.

    A trace lists the refused connections. Where a command has no complete trace, the hint is all
    that is known, so today's hints must keep these opening words.
    """
    return any(hint in finished.note for hint in _OFFLINE_HINTS)


def is_stale_refusal(finished: ToolFinished) -> bool:
    """Return the result's `stale`, in a log of any format."""
    return finished.stale or _STALE_REFUSAL in finished.note
