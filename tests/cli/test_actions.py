import re
from pathlib import Path

import pytest

from refold.cli.actions.table import ACTIONS
from refold.events.errors import UsageError
from support.terminal import terminal
from support.user import DONE


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("undo", {"force": False, "keep": ()}),
        ("undo force  uncertain ", {"force": True, "uncertain": True}),
        ("redo --dry-run --keep a --keep 'b c'", {"dry_run": True, "keep": ("a", "b c")}),
        ("save --user don't  guess\n--always", {"user": True, "text": "don't  guess\n--always"}),
        ("save --always --when-relevant 端口", {"always": False, "text": "端口"}),
        ("save tabs", {"user": False, "always": None}),
        ('save "--user" is a flag', {"user": False, "text": '"--user" is a flag'}),
        ("search --force flag", {"query": "--force flag"}),
        ("exclude 12 --restore", {"seq": 12, "restore": True}),
        ("memory forget a b", {"verb": "forget", "words": "a b"}),
    ],
)
def test_arguments_are_read_from_what_was_typed(typed, expected):
    name, _, text = typed.partition(" ")
    arguments = ACTIONS[name].parse(text)

    assert {field: getattr(arguments, field) for field in expected} == expected


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("undo everything", "/undo has no flag --everything. It has --keep"),
        ("undo 你!", "/undo does not take '你!'"),
        ("undo ''", "/undo does not take ''"),
        ("undo --keep", "--keep needs a PATH"),
        ("exclude", "missing or not valid. Write /exclude EVENT"),
        ("exclude ２", "missing or not valid"),
        ("exclude 1 2", "does not take '2'"),
        ("memory wipe", "Write /memory [search|forget"),
    ],
)
def test_bad_arguments_are_refused_with_the_usage(typed, message):
    name, _, text = typed.partition(" ")
    with pytest.raises(UsageError, match=re.escape(message)):
        ACTIONS[name].parse(text)


def test_help_lists_every_action_under_its_group(user):
    with terminal(user, [DONE]) as t:
        t.send("/help")
        t.see("!command")

    for action in ACTIONS.values():
        assert re.search(rf"^ *{action.group}\n(.+\n)*? */{action.name} ", t.text, re.MULTILINE)


def test_the_manual_lists_every_action():
    for page in ("terminal.md", "editors.md"):
        text = (Path(__file__).parents[2] / "docs" / page).read_text()
        assert [name for name in ACTIONS if f"`/{name}" not in text] == []
