"""Regular expressions that are compiled on first use.

Compiling one takes about 0.1 ms, and the modules that load at start-up define about seventy.
"""

import re
from typing import Any, AnyStr, cast


def lazy_regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """Like `re.compile`, but the result cannot be passed to the functions of `re`."""
    return cast(re.Pattern[AnyStr], LazyRegex(pattern, flags))


class LazyRegex:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self.pattern, self._flags = pattern, flags

    def __getattr__(self, name: str) -> Any:
        value = getattr(re.compile(self.pattern, self._flags), name)
        setattr(self, name, value)  # The next lookup finds it without this method.
        return value
