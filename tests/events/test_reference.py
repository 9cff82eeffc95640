import re
from pathlib import Path
from typing import get_args

import pytest

from refold.events import types as ev

ROOT = Path(__file__).parents[2]


def test_every_event_is_in_the_union_that_a_log_is_read_with():
    assert set(ev.Fact.__subclasses__()) == set(get_args(ev.Event))


@pytest.mark.parametrize("kind", [kind for kind in get_args(ev.Event) if kind is not ev.Unknown])
def test_the_reference_has_every_event_with_all_its_fields(kind):
    reference = (ROOT / "docs/events.md").read_text(encoding="utf-8")
    row = re.search(rf"^\| `{kind.__struct_config__.tag}` \|(.*?)\|", reference, re.MULTILINE)

    assert row and set(re.findall(r"\w+", row[1])) == set(kind.__struct_fields__) - {"seq", "ts"}
