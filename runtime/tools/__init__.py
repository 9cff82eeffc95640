"""The model's tools. A new one is a module with a `Tool`, and a line in `TOOLS`."""

from refold.runtime.tools.command import EXEC_COMMAND
from refold.runtime.tools.patch import APPLY_PATCH
from refold.runtime.tools.plan import UPDATE_PLAN
from refold.runtime.tools.recall import RECALL

TOOLS = {tool.spec.name: tool for tool in (EXEC_COMMAND, APPLY_PATCH, UPDATE_PLAN, RECALL)}
