"""Real projects and real tools, with the default settings."""

import os
import sys
import tempfile

import pytest

from support.sandboxed import needs, require_broker, write

pytestmark = pytest.mark.anyio


async def test_pytest_in_a_virtual_environment_binds_a_loopback_port(project):
    require_broker()
    project.environment["PYTHONPATH"] = os.path.dirname(pytest.__path__[0])
    project.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    test = """
import socket, sys
def test_it(tmp_path):
    server = socket.create_server(("localhost", 0))
    socket.create_connection(("localhost", server.getsockname()[1])).send(b"x")
    assert server.accept()[0].recv(1) == b"x" and sys.prefix.endswith(".venv")
"""
    write(project, {"test_it.py": test})
    python = os.path.realpath(sys.executable)

    ran = await project.run(
        f"{python} -m venv --without-pip .venv && .venv/bin/python -m pytest --basetemp=$TMPDIR/t"
    )

    assert "1 passed" in ran.output, ran.output


@needs("npm")
async def test_npm_test_fetches_from_its_own_server(project):
    require_broker()
    test = """
const http = require("http"), server = http.createServer((_, reply) => reply.end("passed"))
server.listen(0, () => http.get({port: server.address().port, agent: false},
  reply => reply.on("end", () => server.close()).pipe(process.stdout)))
"""
    write(project, {"package.json": '{"scripts": {"test": "node test.js"}}', "test.js": test})

    ran = await project.run("npm test --no-update-notifier")

    assert (ran.code, ran.output.split()[-1]) == (0, "passed"), ran.output


@needs("make", "cc")
async def test_make_builds_and_runs_a_c_program(project):
    source = '#include <stdio.h>\nint main(void) { puts("built"); }\n'
    write(project, {"main.c": source, "Makefile": "test: main\n\t./main\n"})

    assert (await project.run("make -s -j2")).output == "built\n"


async def test_a_denial_behind_a_pipe_is_explained_and_a_quoted_one_is_not(project):
    denied = await project.run("touch ~/x 2>&1 | tail -1")
    quoted = await project.run("echo 'raise Error(\"Permission denied\")' | head")

    assert denied.code == 0 and "--writable" in denied.notes
    assert quoted.notes == ""


async def test_trouble_with_the_users_tmp_is_explained(project):
    with tempfile.NamedTemporaryFile(dir="/tmp") as users:
        ran = await project.run(f"cat {users.name} && echo x > {users.name}")

    assert ("/tmp of its own" if project.backend == "bubblewrap" else "use $TMPDIR") in ran.notes


async def test_a_command_can_open_a_terminal_or_is_told_why_not(project):
    ran = await project.python("import pty; pty.openpty()")

    assert ran.code == 0 if project.backend == "bubblewrap" else "open a terminal" in ran.notes


@pytest.mark.parametrize(
    ("error", "host"),
    [
        ("curl: (6) Could not resolve host: a.example.test", "a.example.test"),
        ("npm error request failed, reason: getaddrinfo EAI_AGAIN a.test", "a.test"),
        ("dial tcp: lookup a.test on [::1]:53: dial udp [::1]:53: connection refused", "a.test"),
        ("Failed to fetch: `https://a.test/simple/x/`\n  Caused by: dns error", "a.test"),
        ("[ERROR] transfer failed: Unknown host a.test: Temporary failure", "a.test"),
    ],
)
async def test_a_failure_for_lack_of_the_network_names_the_host(project, error, host):
    ran = await project.run(f"echo '{error}'; exit 1")

    assert f"--allow-host {host} or --network" in ran.notes and "`network: true`" in ran.notes
