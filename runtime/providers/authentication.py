"""Build the headers and query that identify the user to a provider."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from refold.events.errors import UsageError
from refold.events.values import Wire
from refold.runtime.providers import DIALECTS
from refold.runtime.providers.definitions import Provider

_VARIABLE = r"\$\{([A-Za-z_]\w*)\}"
_SECRET_NAME = r"(?i)auth|key|token|secret|passw|cookie|credential|\bsig|^code$"


class Identity(NamedTuple):
    """What is added to each request. It holds secrets, so it is never logged."""

    headers: dict[str, str]
    query: dict[str, str]


def identity(row: Provider, wire: Wire, key: str, environment: Mapping[str, str]) -> Identity:
    """Raise `UsageError` if a header or query value names a variable that is not set."""
    dialect = DIALECTS[wire]
    headers = dict(dialect.headers)
    if key:
        name = row.key_header or dialect.key_header
        headers[name] = f"Bearer {key}" if name.lower() == "authorization" else key
    replaced = {name.lower() for name in row.headers}
    headers = {name: value for name, value in headers.items() if name.lower() not in replaced}
    headers |= {name: _expanded(row, text, environment) for name, text in row.headers.items()}
    query = {name: _expanded(row, text, environment) for name, text in row.query.items()}
    return Identity(headers, query)


def secret_values(row: Provider, environment: Mapping[str, str]) -> Iterator[str]:
    """Yield the values in a provider's headers and query whose names suggest a secret."""
    for name, text in (*row.headers.items(), *row.query.items()):
        variables = re.findall(_VARIABLE, text)
        for variable in variables:
            if re.search(_SECRET_NAME, f"{variable} {name}") and environment.get(variable):
                yield environment[variable].strip()
        if not variables and re.search(_SECRET_NAME, name):
            yield text.rpartition(" ")[2]  # Without a scheme such as "Bearer".


def _expanded(row: Provider, text: str, environment: Mapping[str, str]) -> str:
    def value_of(found: re.Match[str]) -> str:
        value = environment.get(found[1], "").strip()
        if not (value and value.isascii() and value.isprintable()):
            problem = "has a character that cannot be sent" if value else "is not set"
            raise UsageError(f"{found[1]} {problem}, and the settings of {row.name} need it")
        return value

    return re.sub(_VARIABLE, value_of, text).strip()
