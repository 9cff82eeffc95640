"""Sockets, loopback and allowed hosts. Every server is one that the test started on loopback."""

import base64
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest

from refold.events.errors import UsageError
from refold.sandbox.exec.network.hosts import allows
from refold.sandbox.exec.network.upstream import upstream_for
from support.sandboxed import python, require_broker

pytestmark = pytest.mark.anyio

SERVE = """
from socket import *
server = socket({family}); server.bind({address!r}); server.listen()
print(repr(server.getsockname()))
while True: server.accept()[0].send(b'hello')
"""
ASK = "from socket import *; s = socket({family}); s.connect({address}); print(s.recv(9).decode())"
INNER = """
import anyio, pathlib
from support.sandboxed import Project

async def main():
    project = Project(pathlib.Path.cwd(), "landlock")
    print((await project.python("import socket; socket.socket()")).notes)
    await project.run("true", allow_hosts=("localhost",))

anyio.run(main)
"""
curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


@pytest.fixture(autouse=True)
def _brokered():
    require_broker()


@pytest.fixture
def site():
    class Echo(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body or b"hello")

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "dgram"])
@pytest.mark.parametrize("where", ["loopback", "named", "abstract"])
async def test_the_hosts_servers_are_out_of_reach(project, where, kind, monkeypatch):
    monkeypatch.chdir(project.workspace)  # A socket's path must be short.
    family = socket.AF_INET if where == "loopback" else socket.AF_UNIX
    with socket.socket(family, kind) as server:
        server.bind({"loopback": ("127.0.0.1", 0), "named": "s", "abstract": ""}[where])
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()
        code = f"""
from socket import *
address = {server.getsockname()!r}
for make in (socket, lambda *how: socketpair(*how)[0]):
    for use in (lambda s: s.connect(address) or s.send(b'x'),
                lambda s: s.sendto(b'x', MSG_FASTOPEN, address)):
        try: use(make({family}, {kind}))
        except OSError: pass
"""
        ran = [await project.python(code), await project.python(code, allow_hosts=("localhost",))]
        if where != "loopback":
            ran.append(await project.python(code, network=True))

        assert [each.output for each in ran if each.code] == []
        with pytest.raises(BlockingIOError):
            server.accept() if kind == socket.SOCK_STREAM else server.recv(1)


async def test_a_hosts_socket_is_not_taken_for_one_that_the_sandbox_made(project, monkeypatch):
    monkeypatch.chdir(project.workspace)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("hosts")
        server.listen()

        ran = await project.python(
            "import os; from socket import *\n"
            "own = socket(AF_UNIX); own.bind('own'); os.rename('hosts', 'own'); own.listen()\n"
            "socket(AF_UNIX).connect('own')"
        )

    assert "ConnectionRefusedError" in ran.output


async def test_the_hosts_loopback_is_a_grant_and_a_block_says_so(project, site):
    code = f"import socket; socket.create_connection({site.server_address})"

    blocked, granted = await project.python(code), await project.python(code, network=True)

    assert "--network" in blocked.notes and "`network: true`" in blocked.notes
    assert (granted.code, granted.prepared.confinement.network) == (0, True)


@pytest.mark.parametrize(
    ("family", "address"), [("AF_INET", ("127.0.0.1", 0)), ("AF_UNIX", "s")], ids=["tcp", "unix"]
)
async def test_a_server_started_by_one_command_is_reachable_from_the_next(project, family, address):
    server = await project.start(python(SERVE.format(family=family, address=address)) + " &")
    ask = ASK.format(family=family, address=(await server.says("\n")).strip())

    first = await project.python(ask)
    project.make_repository()  # The sandbox is set up anew, to protect it.
    later = [await project.python(ask), await project.python(ask, sandbox="read-only")]

    assert [each.output for each in (first, *later)] == ["hello\n"] * 3


async def test_a_port_that_the_sandbox_gave_up_is_no_way_to_the_host(project):
    ran = await project.python(
        "from socket import *; print(create_server(('127.0.0.1', 0)).getsockname())"
    )

    with socket.create_server(("127.0.0.1", int(ran.output.split()[1][:-1]))):
        asked = await project.python(f"from socket import *; create_connection({ran.output})")

    assert "ConnectionRefusedError" in asked.output


async def test_a_server_on_every_address_is_open_to_no_other_machine(project):
    ran = await project.python(
        "from socket import *; s = create_server(('', 0)); create_connection(s.getsockname())\n"
        "print(s.getsockopt(SOL_SOCKET, SO_BINDTODEVICE, 16) == b'lo\\0')"
    )

    assert ran.output == f"{project.backend == 'landlock'}\n"  # bubblewrap has only loopback.


async def test_asyncio_and_multiprocessing_work(project):
    ran = await project.python(
        "import asyncio, multiprocessing as m; asyncio.run(asyncio.sleep(0))\n"
        "with m.Manager() as manager, m.get_context('forkserver').Pool(1) as pool:\n"
        "    print(manager.list(pool.map(abs, [-1])))"
    )

    assert ran.output == "[1]\n"


@curl
@pytest.mark.parametrize("way", ["", "--proxytunnel"], ids=["http", "connect"])
async def test_only_allowed_hosts_are_reached_and_each_connection_is_told(project, site, way):
    port, content = site.server_port, "x" * 500_000
    (project.workspace / "f").write_text(content)
    ask = f"curl -sSf -H Expect: -d @f --noproxy '' {way} http://%s:{port}/path?q"
    hosts = ("*.a.localhost",)

    allowed = await project.run(ask % "www.a.localhost", allow_hosts=hosts)
    refused = await project.run(ask % "b.localhost", allow_hosts=hosts)

    assert allowed.output == content
    assert refused.code
    assert "--allow-host b.localhost" in refused.notes
    assert project.connections == [
        ("run", "www.a.localhost", port, True),
        ("run", "b.localhost", port, False),
    ]
    (request,) = site.requests
    assert (request.path, request.headers["Proxy-Authorization"]) == ("/path?q", None)


@curl
async def test_one_commands_hosts_are_not_anothers(project, site):
    login = (await project.run("printf $http_proxy", allow_hosts=("localhost",))).output
    ask = f"curl -sS --noproxy '' http://localhost:{site.server_port}"

    other = await project.run(ask, allow_hosts=("a.localhost",))
    stale = await project.run(f"{ask} -x {login}", allow_hosts=("a.localhost",))
    own = await project.run(f"curl -sS localhost:{site.server_port}", allow_hosts=("localhost",))

    assert "not an allowed host" in other.output
    assert "use the login" in stale.output
    assert (own.output, len(site.requests)) == ("hello", 1)


@pytest.mark.parametrize("first_line", [b"nonsense \xff", b"CONNECT a\x1b[0m:1 HTTP/1.1"])
async def test_the_proxy_turns_away_what_is_not_a_request(project, first_line):
    ran = await project.python(
        "import os, socket; port = os.environ['http_proxy'].rpartition(':')[2]\n"
        "s = socket.create_connection(('127.0.0.1', port))\n"
        f"s.send({first_line!r} + b'\\r\\n' * 2)\n"
        "print(s.recv(12))",
        allow_hosts=("localhost",),
    )

    assert (ran.output, project.connections) == ("b'HTTP/1.1 400'\n", [])


@pytest.mark.parametrize(
    ("pattern", "host", "allowed"),
    [
        (" Example.test. ", "example.test", True),
        ("example.test", "www.example.test", False),
        ("*.example.test", "a.b.example.test", True),
        ("*.example.test", "example.test", False),
        ("*.example.test", "notexample.test", False),
        ("example.test:443", "example.test", True),
        ("example.test:80", "example.test", False),
        ("*.0.1", "127.0.0.1", False),
        ("[::1]", "::1", True),
    ],
)
def test_a_host_is_matched_exactly_or_as_a_subdomain(pattern, host, allowed):
    assert allows([pattern], host, 443) is allowed


@pytest.mark.parametrize("pattern", ["", "*", "https://example.test", "a..test", "a.*.test"])
def test_a_malformed_host_is_named(pattern):
    with pytest.raises(UsageError, match="cannot allow the host"):
        allows([pattern], "example.test", 443)


async def test_without_a_broker_what_needs_one_is_refused(project):
    """refold inside refold has none, as the kernel allows one to a process."""
    if project.backend == "bubblewrap":
        pytest.skip("has a loopback of its own")
    project.environment |= {"PYTHONPATH": ":".join(sys.path), "PYTHONDONTWRITEBYTECODE": "1"}
    (project.workspace / "inner.py").write_text(INNER)

    ran = await project.run(f"{sys.executable} inner.py")

    assert "refuses loopback too, which needs bubblewrap" in ran.output
    assert "cannot keep commands to the allowed hosts" in ran.output
    assert "Install bubblewrap" in ran.output


async def test_an_allowed_name_that_turns_out_to_be_this_machine_is_refused(project, site):
    name = "127.1"  # Not an address as written, yet it resolves to one with no name server.
    code = f"import urllib.request as r; r.urlopen('http://{name}:{site.server_port}')"

    ran = await project.python(code, allow_hosts=(name,))

    assert "403" in ran.output
    assert (project.connections, site.requests) == ([("run", name, site.server_port, False)], [])


@pytest.fixture
def users_proxy(project):
    """A company's proxy. It answers for every host itself, except `blocked.test`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.requestline, self.headers["Proxy-Authorization"]))
            self.send_response(403 if "blocked" in self.path else 200)
            self.end_headers()
            self.close_connection = self.command != "CONNECT"
            self.wfile.write(b"hello" * self.close_connection)

        do_CONNECT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        seen = []
        address = f"http://me:p%40ss@127.0.0.1:{server.server_port}"
        project.environment |= {"http_proxy": address, "HTTPS_PROXY": address}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield seen
        server.shutdown()


@curl
async def test_allowed_hosts_are_reached_through_the_users_own_proxy(project, users_proxy, site):
    hosts = ("a.test", "blocked.test", "localhost")
    login = f"Basic {base64.b64encode(b'me:p@ss').decode()}"

    plain = await project.run("curl -sS http://a.test/x; echo $http_proxy", allow_hosts=hosts)
    tunnel = await project.run("curl -sSp http://a.test/y", allow_hosts=hosts)
    local = await project.run(f"curl -sS localhost:{site.server_port}", allow_hosts=hosts)
    refused = await project.run("curl -sSp http://b.test", allow_hosts=hosts)
    assert users_proxy == [
        ("GET http://a.test/x HTTP/1.1", login),
        ("CONNECT a.test:80 HTTP/1.1", login),
        ("GET /y HTTP/1.1", None),
    ]
    blocked = await project.run("curl -sSp http://blocked.test", allow_hosts=hosts)

    assert [each.output[:5] for each in (plain, tunnel, local)] == ["hello"] * 3
    assert "p%40ss" not in plain.output
    assert "--allow-host b.test" in refused.notes
    assert "own proxy ($HTTPS_PROXY) answered 403" in blocked.notes


@curl
@pytest.mark.parametrize("address", ["socks5://me:secret@127.0.0.1", "me:secret@127.0.0.1:x"])
async def test_a_proxy_that_cannot_be_used_is_named_and_not_bypassed(project, address):
    project.environment["ALL_PROXY"] = address

    ran = await project.run("curl -sSp http://a.test", allow_hosts=("a.test",))

    assert "own proxy ($ALL_PROXY) is not" in ran.notes
    assert "secret" not in ran.notes + ran.output


@pytest.mark.parametrize(
    ("exceptions", "host", "is_direct"),
    [
        ("*", "a.test", True),
        ("b.test, .A.test", "www.a.test", True),
        ("*.a.test", "www.a.test", True),
        ("a.test", "nota.test", False),
        ("a.test:443", "a.test", True),
        ("a.test:80", "a.test", False),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("", "::1", True),
    ],
)
def test_no_proxy_names_the_hosts_that_are_reached_directly(exceptions, host, is_direct):
    environment = {"https_proxy": "proxy.test:1", "NO_PROXY": exceptions}

    assert (upstream_for(environment, host, 443, is_tunnel=True) is None) == is_direct


@pytest.mark.parametrize(("family", "address"), [("AF_INET", "127.0.0.1"), ("AF_INET6", "::1")])
async def test_an_opened_port_leads_to_a_server_on_either_loopback(project, family, address):
    server = await project.start(python(SERVE.format(family=family, address=(address, 0))))
    if "Error" in (said := await server.says("\n")) or "Traceback" in said:
        pytest.skip("this machine has no IPv6")

    port = server.job.open_port(int(said.split(",")[1].strip(" )\n")))

    async with await anyio.connect_tcp(
        "127.0.0.1" if project.backend == "bubblewrap" else address, port
    ) as stream:
        assert await stream.receive() == b"hello"
