"""Servers that others wrote. The reference one is opt-in:

npm install @modelcontextprotocol/server-everything
MCP_EVERYTHING=$PWD/node_modules/.bin/mcp-server-everything pytest tests/runtime/features/mcp
"""

import os
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from support.mcp_user import use
from support.user import wait_until

pytestmark = pytest.mark.anyio
EVERYTHING = os.environ.get("MCP_EVERYTHING")
WITH_THE_SDK = """
from mcp.server import MCPServer
server = MCPServer("adder")
@server.tool()
def add(a: int, b: int) -> int:
    return a + b
server.run()
"""


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@pytest.fixture(params=["stdio", "streamableHttp"])
def everything(request, user):
    if not EVERYTHING:
        pytest.skip("MCP_EVERYTHING does not name @modelcontextprotocol/server-everything")
    if request.param == "stdio":
        yield {"command": EVERYTHING}
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen(
        [EVERYTHING, request.param], env=user.env | {"PORT": str(port)}
    ) as server:
        try:
            wait_until(lambda: listens(port))
            yield {"type": "http", "url": f"http://127.0.0.1:{port}/mcp"}
        finally:
            server.kill()


async def test_the_reference_server_works(user, everything):
    user.serve(s=everything)
    calls = (
        use("get-sum", a=2, b=3),
        use("get-tiny-image"),
        use("get-structured-content", location="Chicago"),
        use("get-resource-links", count=2),
        use("read_resource"),
        use("read_resource", uri="demo://resource/dynamic/text/1"),
        use("trigger-long-running-operation", duration=0.2, steps=2),
    )

    async with user.open(*calls, "Done.") as session:
        await session.run(prompt := await session.mcp["s"].prompt("args-prompt", ["city=Oslo"]))

    total, _, weather, links, listing, resource, _ = user.model.results
    assert [event["outcome"] for event in user.events("tool_finished")] == ["ok"] * len(calls)
    assert "5" in total and "temperature" in weather and "Oslo" in prompt
    assert "demo://" in links and "demo://" in listing and "Resource 1" in resource
    assert user.events("tool_finished")[1]["images"][0]["media_type"] == "image/png"
    assert not user.warnings


async def test_a_server_made_with_the_official_package_works(user):
    user.serve(s={"command": sys.executable, "args": ["-c", WITH_THE_SDK]})

    assert await user.turn(use("add", a=2, b=3)) == ["5"]
