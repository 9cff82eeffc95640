"""Parse the `hooks` field in the front matter of a role or a skill."""

import re
from pathlib import Path

import yaml

from refold.events.errors import UsageError
from refold.runtime.config.config_files import SettingsFile
from refold.runtime.config.hook_settings import Hook, read_hooks

_MAX_CHARS = 50_000


def hooks_in(path: Path, text: str) -> list[Hook]:
    """Return a file's hooks. Raise ValueError if they cannot be read, since one may be a guard."""
    # The other fields are often not valid YAML, and an alias could expand without limit.
    field = re.search(r"(?m)^hooks[ \t]*:.*(?:\n(?:[ \t#].*)?)*", text)
    source = field[0][:_MAX_CHARS] if field else ""
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(source)):
            raise yaml.YAMLError
        table = yaml.safe_load(source)["hooks"]
        return list(read_hooks(SettingsFile(path, text.encode()), table, []))
    except (yaml.YAMLError, UsageError, TypeError, RecursionError):
        raise ValueError("its hooks cannot be read") from None
