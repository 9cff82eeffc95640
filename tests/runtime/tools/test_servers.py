"""The user's browser reaches a job's server, on loopback only, and that is shown and logged."""

import socket
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import anyio
import pytest

from refold.events import types as ev
from support.approvals import call, command, opened, turn
from support.sandboxed import python, require, require_broker
from support.user import DONE

pytestmark = pytest.mark.anyio

SERVE = """
import http.server as h, os, time
while not os.path.exists("go"): time.sleep(0.02)

server = h.HTTPServer(("", {port}), h.SimpleHTTPRequestHandler)
print("Serving on", server.server_port); server.serve_forever()
"""


def serve(port=0):
    return command(python(SERVE.format(port=port)), background=True)


async def browse(url):
    def get():
        with build_opener(ProxyHandler({})).open(url, timeout=20) as response:
            return response.read()

    return await anyio.to_thread.run_sync(get)


def addresses_listening_on(port):
    rows = [
        row.split()
        for table in Path("/proc/net").glob("tcp*")
        for row in table.read_text().splitlines()
    ]
    return {row[1][:-5] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
async def test_a_jobs_server_is_open_until_the_job_ends(user, backend):
    require(backend)
    user.configure(f'sandbox_backend = "{backend}"')
    user.write("go", "page" * 100_000)
    script = [serve(), DONE, call("write_stdin", session_id=1, terminate=True), DONE]

    async with opened(user, script) as (session, requests):
        await session.run("Serve.")
        [event] = user.events("port_opened")
        port = event["port"]
        url = f"http://localhost:{port}"
        assert await browse(f"{url}/go") == b"page" * 100_000
        if backend == "bubblewrap":  # Under Landlock, the socket is tied to the loopback device.
            assert addresses_listening_on(port) <= {"0100007F", "0" * 24 + "01000000"}
        await session.run("Stop.")

        assert not addresses_listening_on(port)
    assert url.encode() in requests[1].body


async def test_a_late_server_gets_another_port_if_the_user_has_that_one(user):
    require("bubblewrap")
    seen, announced = [], anyio.Event()

    def listen(event, line, state):
        if isinstance(event, ev.PortOpened):
            seen.append(event)
            announced.set()

    with socket.create_server(("127.0.0.1", 0)) as users:
        port = users.getsockname()[1]
        async with opened(user, [serve(port), DONE], listeners=[listen]) as (session, _):
            await session.run("Serve.")
            user.write("go", "page")
            with anyio.fail_after(30):
                await announced.wait()

            assert seen[0].port == port != seen[0].host_port
            assert await browse(f"{seen[0].url}/go") == b"page"


def test_the_user_is_shown_the_address(user):
    require("bubblewrap")
    user.write("go", "")

    run = user.ask("Serve.", [serve(), DONE]).expect()

    [event] = user.events("port_opened")
    assert f"Job 1 is serving at http://localhost:{event['host_port']}" in run.err


@pytest.mark.parametrize("then", ["exit 1", "sleep 60"])
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_write_above_the_workspace_is_named_whatever_the_error_says(user, backend, then):
    """Node reports a folder that it cannot create as missing."""
    require(backend)
    require_broker()
    user.configure(f'sandbox_backend = "{backend}"')
    modules = user.root / "node_modules"
    modules.mkdir()
    dev = f"mkdir ../node_modules/.vite 2>/dev/null || echo ENOENT: mkdir {modules}/.vite; {then}"

    [result] = turn(user, command(dev, background=True)).results

    assert f"The sandbox refused a write to {modules}/.vite" in result
    assert f"--writable {modules}." in result and f'`writable: ["{modules}"]`' in result
