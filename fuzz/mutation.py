"""Mutating lines of JSON by line and by field. Changed bytes would seldom get past the decoder."""

import json
from contextlib import suppress

_NUMBERS = [0, -1, 1, 2, 3, 10, 2**31, 2**53, 2**63 - 1, -(2**63), 2**64, 10**400]
_FRACTIONS = [0.5, -0.5, 1e308, -1e308, 1e-320, float("inf"), float("nan")]
_TEXTS = [
    *("", " ", "\n", "\0", "\0ff", "\ud800", "\u2028", "\x1b[2J", "é²", "x" * 300, "0" * 64),
    *(".", "..", "../outside", "/", "/a", "a/", "a/b", ".git/config", "~nobody", "http://["),
    *("{", "{}", "[]", "null", '{"cmd": 1}', '{"cmd": "\\ud800"}', '{"input": []}', "[" * 2000),
]
_ANY = [None, True, False, [], {}, [[]], [{}], [None], {"": {}}, *_NUMBERS[:3], 0.5, "", "x"]


def mutated(data, seeds, random):
    """Values and lines also come from one of the seeds."""
    lines, donors = data.splitlines(), random.choice(seeds).splitlines()
    for _ in range(random.choice((1, 1, 2, 4))):
        if not lines:
            break
        at, other = random.randrange(len(lines)), random.randrange(len(lines))
        match random.randrange(12):
            case 0:
                del lines[at : at + random.choice((1, 1, 3, len(lines)))]
            case 1:
                lines.insert(other, lines[at])
            case 2:
                lines.insert(other, lines.pop(at))
            case 3:
                lines.insert(at, random.choice(donors))
            case _:
                with suppress(ValueError, RecursionError, IndexError):
                    lines[at] = _with_another_field(lines[at], lines + donors, random)
    return b"\n".join(lines) + b"\n"


def _with_another_field(line, donors, random):
    root = [json.loads(line)]
    holder, key = random.choice(list(_places(root)))
    old = holder[key]
    donated = [each[name] for each, name in _places([json.loads(random.choice(donors))])]
    alike = [value for value in donated if type(value) is type(old)] or donated
    odd = {int: _NUMBERS, float: _FRACTIONS, str: _TEXTS}.get(type(old), _ANY)
    if holder is not root and random.random() < 0.1:
        del holder[key]
    elif isinstance(old, list) and random.random() < 0.5:
        old += old[-1:]
    else:
        holder[key] = random.choice(random.choice((odd, odd, odd, alike, alike, _ANY)))
    return json.dumps(root[0], separators=(",", ":")).encode()


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list) and key != "parameters":  # A tool's long schema.
            yield from _places(holder[key])
