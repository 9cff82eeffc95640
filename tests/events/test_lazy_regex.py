import importlib
import re
from pathlib import Path

from refold import events
from refold.events.lazy_regex import LazyRegex, lazy_regex


def test_a_pattern_keeps_its_flags():
    assert lazy_regex("a+", re.IGNORECASE).findall("Aa b a") == ["Aa", "a"]


def test_every_lazy_pattern_compiles():
    package = Path(events.__file__).parents[1]
    users = [
        ".".join(["refold", *path.relative_to(package).with_suffix("").parts])
        for path in package.glob("*/**/*.py")
        if " = lazy_regex(" in path.read_text()
    ]
    values = [value for name in users for value in vars(importlib.import_module(name)).values()]
    patterns = [value for value in values if isinstance(value, LazyRegex)]

    assert len(patterns) > 50 and all(each.groups >= 0 for each in patterns)
