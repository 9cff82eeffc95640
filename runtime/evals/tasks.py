"""Read a task file. It may be someone else's, so it cannot choose access, a model or a key."""

import os
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import fields, replace

from refold.events.errors import UsageError
from refold.runtime.config.settings import MAX_FILE_BYTES, read_text, table_of
from refold.runtime.evals.trial import CHECK_TIMEOUT_S, LONGEST_S

EXAMPLES = Path(__file__).with_name("examples") / "tasks.toml"

Text = Annotated[str, Meta(pattern=r"\A[^\0]+\Z")]


class EvalTask(Struct, frozen=True, kw_only=True):
    name: Annotated[Text, Meta(max_length=100)]
    prompt: Text
    check: Text
    folder: Text = "."
    commit: Text | None = None
    expect: tuple[Text, ...] | None = None
    protect: tuple[Text, ...] | None = None
    check_timeout: Annotated[float, Meta(gt=0, lt=LONGEST_S)] = CHECK_TIMEOUT_S
    max_steps: Annotated[int, Meta(ge=1)] | None = None


_FIELDS = {field.name: field for field in fields(EvalTask)}
_PATTERNS = ("expect", "protect")


def read_tasks(path: Path) -> list[EvalTask]:
    """Parse and validate a task file. Each task's folder is returned as an absolute path."""
    if not path.is_file():
        raise UsageError(f"there is no task file {path}. `refold eval --examples` needs none")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over 1 MB. Split it")
    table = table_of(read_text(path), path)
    if stray := [name for name in table if name != "task"]:
        raise UsageError(
            f"{path}: {stray[0][:40]!r} is outside any task. Begin each task with [[task]]"
        )
    entries = table.get("task")
    if not (entries and isinstance(entries, list) and all(isinstance(e, dict) for e in entries)):
        raise UsageError(f"{path} has no task. Begin each with [[task]], in double brackets")
    tasks: dict[str, EvalTask] = {}
    for number, entry in enumerate(entries, 1):
        name = entry.get("name")
        try:
            task = _task(entry, path.parent)
            if tasks.setdefault(task.name, task) is not task:
                raise UsageError("name: an earlier task has the same name")
        except UsageError as error:
            raise task_error(path, name if isinstance(name, str) else "", error, number) from None
    return list(tasks.values())


def task_error(path: Path, name: str, error: Exception, number: int = 0) -> UsageError:
    task = repr(name.strip()[:100]) if name.strip() else number
    return UsageError(f"{path}: task {task}: {error}")


def _task(entry: dict[str, Any], base: Path) -> EvalTask:
    for name in entry:
        if name not in _FIELDS:
            near = get_close_matches(name[:40].lower(), _FIELDS, n=1)
            fix = f"Did you mean {near[0]}?" if near else f"A task has: {', '.join(_FIELDS)}"
            raise UsageError(f"{name[:40]}: there is no such field. {fix}")
    for name, field in _FIELDS.items():
        if field.required and name not in entry:
            raise UsageError(f"{name}: it is missing")
    if not entry.keys() & {"folder", "commit"}:
        raise UsageError('folder: it is missing. Give one, such as ".", or a commit')
    task = EvalTask(**{name: _value(name, value) for name, value in entry.items()})
    folder = Path(os.path.realpath(base / os.path.expanduser(task.folder)))
    if not os.path.isdir(folder):
        raise UsageError(f"folder: there is no folder {folder}")
    return replace(task, folder=str(folder))


def _value(name: str, value: Any) -> Any:
    if name in _PATTERNS:
        value = list(map(_trimmed, value if isinstance(value, list) else [value]))
    try:
        value = msgspec.convert(_trimmed(value), _FIELDS[name].type)
    except msgspec.ValidationError as error:
        problem = "it is empty, or is not text" if "regex" in str(error) else error
        raise UsageError(f"{name}: {problem}") from None
    for pattern in value if name in _PATTERNS else ():
        if pattern.startswith("/") or ".." in PurePosixPath(pattern).parts:
            raise UsageError(f"{name}: {pattern[:60]!r} is not inside the task's folder")
    return value


def _trimmed(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value
