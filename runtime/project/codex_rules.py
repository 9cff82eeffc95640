"""Translate Codex's `.rules` files into refold's deny and ask rules.

The files are Starlark, whose syntax is a subset of Python's. They are parsed and never run.
"""

import ast
import glob
import shlex
from itertools import islice, product
from typing import Any

from refold.events.errors import UsageError
from refold.runtime.config.config_files import SettingsFile
from refold.runtime.config.settings import Rules

_MAX_FORMS = 1000  # For one rule, whose words may each have alternatives.
_LISTS = {"forbidden": "deny", "prompt": "ask"}


def translate(file: SettingsFile) -> Rules:
    """Return a file's restrictions, or raise UsageError if one cannot be understood.

    Allow rules are skipped, since in Codex they let a command leave the sandbox.
    """
    lists: dict[str, list[str]] = {"deny": [], "ask": []}
    text, line = file.text, 1
    if not any(decision in text for decision in _LISTS):
        return Rules()
    try:
        for statement in ast.parse(text).body:
            line = statement.lineno
            if not any(repr(decision) in ast.unparse(statement) for decision in _LISTS):
                continue
            match statement:
                case ast.Expr(ast.Call(ast.Name("prefix_rule"), [], keywords)):
                    given = {each.arg: ast.literal_eval(each.value) for each in keywords}
                    if name := _LISTS.get(given.get("decision", "allow")):
                        lists[name] += _rules(given["pattern"])
                case _:
                    raise ValueError
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or line
        raise UsageError(
            f"{file.path}, line {line}: refold cannot enforce this rule",
            'Write it as prefix_rule(pattern=["git", "push"], decision="forbidden")',
        ) from None
    return Rules(deny=tuple(lists["deny"]), ask=tuple(lists["ask"]))


def _rules(pattern: Any) -> list[str]:
    choices = ([word] if isinstance(word, str) else word for word in pattern)
    forms = list(islice(product(*choices), _MAX_FORMS + 1))
    if not (isinstance(pattern, list) and pattern and len(forms) <= _MAX_FORMS):
        raise ValueError
    return [f"run({shlex.join(map(glob.escape, words))} *)" for words in forms]
