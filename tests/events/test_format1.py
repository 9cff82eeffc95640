"""Facts that format 1 kept only in a message are read from fields now, and from old text too."""

import pytest

from refold.events.format1 import is_stale_refusal, origin_of
from refold.events.types import ToolFinished, UserMessage


@pytest.mark.parametrize(
    ("fields", "origin"),
    [
        ({"text": "Fix it."}, "user"),
        ({"text": "Any wording.", "origin": "review"}, "review"),
        ({"text": "The plan is accepted. Carry it out.\n\nBe quick."}, "plan_accepted"),
        (
            {"text": "A reviewer has sent your work back. Put it right, and report again.\n\nNo."},
            "review",
        ),
    ],
)
def test_the_origin_of_a_prompt(fields, origin):
    assert origin_of(UserMessage(**fields)) == origin


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"note": "Any wording.", "stale": True}, True),
        ({"note": "Error: Someone else has changed a.txt since you looked."}, True),
        ({"note": "Error: a.txt does not exist."}, False),
    ],
)
def test_a_refusal_to_delete_unseen_changes(fields, expected):
    assert is_stale_refusal(ToolFinished(call_id="1", outcome="failed", **fields)) == expected
