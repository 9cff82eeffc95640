"""The table of built-in tools. To add one, write a module with a `Tool` and list it here."""

from refold.events.access import Access
from refold.runtime.features.subagents.tool import DELEGATE
from refold.runtime.tools.command import EXEC_COMMAND, WRITE_STDIN
from refold.runtime.tools.patch import APPLY_PATCH
from refold.runtime.tools.plan import UPDATE_PLAN
from refold.runtime.tools.recall import RECALL
from refold.runtime.tools.tool import Tool

TOOLS = {
    tool.name: tool
    for tool in (EXEC_COMMAND, WRITE_STDIN, APPLY_PATCH, UPDATE_PLAN, RECALL, DELEGATE)
}


def tools_for(access: Access) -> dict[str, Tool]:
    """Return the tools to offer. Plan mode keeps all of them, as a change would break the cache."""
    more: list[Tool] = []
    if access.harness == "safe":
        from refold.runtime.features.search.tool import SEARCH_CODE
        from refold.runtime.tools.diagnostics import LANGUAGE_DIAGNOSTICS
        from refold.runtime.tools.files import LIST_FILES, READ_FILE, SEARCH_FILES

        more += [READ_FILE, LIST_FILES, SEARCH_FILES, SEARCH_CODE, LANGUAGE_DIAGNOSTICS]
    if access.web:
        from refold.runtime.features.web.tools import WEB_FETCH, WEB_SEARCH

        more += [WEB_SEARCH, WEB_FETCH]
    return TOOLS | {tool.name: tool for tool in more}


def builtin_tool(name: str) -> Tool | None:
    """Return the built-in tool with this name, whether or not a session offers it."""
    return TOOLS.get(name) or tools_for(Access(harness="safe", web=True)).get(name)
