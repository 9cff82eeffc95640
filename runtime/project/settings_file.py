"""Change one setting in `config.toml`, and keep the rest of the file as it was written."""

import codecs
import re
import tomllib
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from refold.events.errors import UsageError
from refold.events.store.atomic_write import lock_for, replace_file
from refold.runtime.config import settings
from refold.runtime.project.settings_layers import check


def save(home_folder: Path, dotted_name: str, value: Any) -> bool:
    """Set a value, or remove it if `value` is None. Return whether the file changed.

    The file is only written if the result is valid. It may be invalid beforehand, so that a bad
    value can be corrected.
    """
    path, names = home_folder / settings.FILE_NAME, names_in(dotted_name)
    if value is not None:
        settings.check_name(names[0])
    with lock_for(path):
        before = settings.read_text(path)
        settings.table_of(before, path)  # Report a syntax error in the usual way.
        after = _edited(before, names, value)
        if after == before:
            return False
        if fault := _fault(after, path):
            if not _fault(before, path):  # The line number refers to text that was not saved.
                fault = re.sub(rf"^{re.escape(str(path))}, line \d+: ", "", fault)
            raise UsageError(f"{fault.rstrip('.')}. The file was not changed")
        has_bom = path.exists() and path.read_bytes().startswith(codecs.BOM_UTF8)
        replace_file(path, after.encode("utf-8-sig" if has_bom else "utf-8"), keep_mode=True)
    return True


def names_in(dotted_name: str) -> list[str]:
    """Split a dotted name. As in TOML, a part with a dot is quoted: models."glm-5.1".window."""
    part = r'[\w/:@+-]+|"[^"\n]+"'
    if not re.fullmatch(rf"(?:{part})(?:\.(?:{part})){{0,9}}", dotted_name.strip()):
        raise UsageError("that is not a setting's name. `refold config` lists them")
    return [name.strip('"') for name in re.findall(part, dotted_name)]


def value_from(dotted_name: str, words: Sequence[str]) -> Any:
    """Parse a typed value as TOML, except that text needs no quotes and a list no brackets."""
    default: Any = settings.Values()
    for name in names_in(dotted_name):
        default = getattr(default, name, None)
    is_list = isinstance(default, tuple)
    if len(words) > 1 and not is_list:
        raise UsageError(f"{dotted_name} takes one value. Put it in quotes if it has spaces")
    try:
        value = tomlkit.value(words[0].strip()).unwrap()
    except (ValueError, RecursionError, TOMLKitError):
        value = words[0].strip()
    if is_list and not (len(words) == 1 and isinstance(value, list)):
        return [word.strip() for word in words]
    return value


def _fault(text: str, path: Path) -> str | None:
    try:
        check(settings.parse(text, path, {}))
    except UsageError as error:
        return str(error)
    return None


def _edited(text: str, names: list[str], value: Any) -> str:
    wanted = tomllib.loads(text)
    if not _put(wanted, names, value, lambda holds_tables: {}):
        return text
    ending = "\r\n" if text.count("\r\n") * 2 > text.count("\n") else "\n"
    whole = text if text.endswith("\n") or not text else text + ending
    # A new [header] reads best, but among dotted keys it would capture those that follow it.
    for new_table in (tomlkit.table, lambda holds_tables: tomlkit.inline_table()):
        with suppress(ValueError, TOMLKitError):
            document = tomlkit.parse(whole)
            _put(document, names, _on_one_line(value), new_table)
            edited = tomlkit.dumps(document)
            if _without_empty(tomllib.loads(edited)) == _without_empty(wanted):
                return edited if ending == "\n" else re.sub(r"(?<!\r)\n", ending, edited)
    raise UsageError(f"{'.'.join(names)} cannot be saved like that. Edit the file by hand")


def _put(table: Any, names: list[str], value: Any, new_table: Callable[[bool], Any]) -> bool:
    """Set or remove a nested value. Return False if there was nothing to remove."""
    for depth, name in enumerate(names[:-1], 1):
        if name not in table:
            if value is None:
                return False
            table[name] = new_table(depth < len(names) - 1)
        table = table[name]
        if not isinstance(table, MutableMapping):
            raise UsageError(f"{'.'.join(names[:depth])} is a value, not a table")
    if value is None:
        return table.pop(names[-1], None) is not None
    table[names[-1]] = list(value) if isinstance(value, tuple) else value
    return True


def _on_one_line(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table


def _without_empty(value: Any) -> Any:
    """Remove empty tables. A table of dotted keys disappears when its last key is removed."""
    if not isinstance(value, dict):
        return value
    return {name: kept for name, item in value.items() if (kept := _without_empty(item)) != {}}
