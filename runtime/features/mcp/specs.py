"""Make the names and descriptions of a server's tools acceptable to every provider."""

import hashlib
import re
from collections.abc import Collection

MAX_NAME_CHARS = 64
MAX_DESCRIPTION_CHARS = 2048


def offered_names(prefix: str, names: Collection[str]) -> dict[str, str]:
    """Return the name under which the model sees each tool, whatever the order of `names`."""
    offered: dict[str, str] = {}
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in names}
    taken: set[str] = set()
    for name in sorted(names, key=lambda name: (plain[name] != name, name)):
        whole = prefix + plain[name]
        if len(whole) > MAX_NAME_CHARS or whole in taken:
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
            whole = f"{whole[: MAX_NAME_CHARS - 9]}_{digest}"
        if whole not in taken:
            offered[name] = whole
            taken.add(whole)
    return offered


def capped(text: str) -> str:
    return text if len(text) <= MAX_DESCRIPTION_CHARS else text[: MAX_DESCRIPTION_CHARS - 1] + "…"
