"""Advice ends in something to do, and each interface has its own way to do it."""

from typing import NamedTuple


class Terms(NamedTuple):
    go_on: str
    try_again: str
    other_model: str
    redo: str
    keep: str
    take_uncertain: str


SHELL = Terms(
    go_on="use --continue",
    try_again="Use --continue to try again",
    other_model="--continue --model NAME",
    redo="`refold redo`",
    keep="use --keep",
    take_uncertain="`refold redo`, then again with --uncertain",
)
TERMINAL = Terms(
    go_on="send a message to go on",
    try_again="Send a message to try again",
    other_model="/model NAME",
    redo="/redo",
    keep="keep it",
    take_uncertain="/redo, then the same move again, and choose them",
)
EDITOR = SHELL._replace(
    go_on="use a new message",
    try_again="Use a new message to try again",
    other_model="pick one",
    take_uncertain="/redo, then `/undo uncertain`",
    redo="/redo",
)
