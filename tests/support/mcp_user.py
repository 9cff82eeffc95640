"""A user who has MCP servers."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from refold.runtime import AccessChoice, Session
from refold.runtime.testing import Call, ScriptedModel
from support.user import User

SERVER = str(Path(__file__).with_name("mcp_server.py"))
FULL = AccessChoice(permission="full")


def small(*modes, **keys):
    """The entry for our small server."""
    return {"command": sys.executable, "args": ["-S", SERVER, *modes], **keys}


@contextmanager
def http_server():
    command = [sys.executable, "-S", SERVER, "--http"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp", process
        finally:
            process.kill()


def use(tool, server="s", **arguments):
    return Call(f"mcp__{server}__{tool}", arguments)


def offered(request):
    functions = (tool["function"] for tool in request["tools"])
    return {each["name"]: each for each in functions if each["name"].startswith("mcp__")}


class McpUser(User):
    def __init__(self, root):
        super().__init__(root)
        self.model = ScriptedModel()

    def serve(self, **servers):
        self.keep(".claude.json", {"mcpServers": servers})

    def open(self, *steps, access=FULL, **options) -> Session:
        self.model.add(*steps)
        return self.model.session(self.project, environment=self.env, access=access, **options)

    async def turn(self, *steps, **options):
        """Returns the results of the session's calls."""
        async with self.open(*steps, "Done.", **options) as session:
            answer = await session.run("go")
        assert answer.reason == "done", answer.message
        return self.model.results

    @property
    def warnings(self):
        return "\n".join(event["text"] for event in self.events("warned"))
