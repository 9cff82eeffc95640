"""The model's built-in tools. A new one is a module with a `Tool`, and a line here."""

from refold.events.access import Harness
from refold.runtime.tools.command import BASH, EXEC_COMMAND
from refold.runtime.tools.patch import APPLY_PATCH
from refold.runtime.tools.plan import UPDATE_PLAN
from refold.runtime.tools.read_image import READ_IMAGE
from refold.runtime.tools.recall import RECALL
from refold.runtime.tools.tool import Tool
from refold.runtime.tools.write_stdin import WRITE_STDIN

TOOLS = {tool.name: tool for tool in (EXEC_COMMAND, WRITE_STDIN, APPLY_PATCH, UPDATE_PLAN, RECALL)}


def builtin_tools(harness: Harness, *, vision: bool = False) -> dict[str, Tool]:
    """Return the tools of a harness, without those of features.

    Plan mode offers the same tools and refuses patches, because a changed list breaks the cache.
    """
    more = [READ_IMAGE] if vision else []
    if harness == "safe":
        from refold.runtime.tools.diagnostics import LANGUAGE_DIAGNOSTICS
        from refold.runtime.tools.files import LIST_FILES, READ_FILE, SEARCH_FILES

        more += [READ_FILE, LIST_FILES, SEARCH_FILES, LANGUAGE_DIAGNOSTICS]
    first = {BASH.name: BASH} if harness == "bash" else TOOLS
    return first | {tool.name: tool for tool in more}


def repair_targets() -> dict[str, Tool]:
    """Return the tools that a call may be understood as, whether or not they are offered."""
    from refold.runtime.tools.files import LIST_FILES, READ_FILE, SEARCH_FILES

    return TOOLS | {tool.name: tool for tool in (READ_FILE, LIST_FILES, SEARCH_FILES, READ_IMAGE)}
