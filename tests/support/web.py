"""A web server on loopback, whose pages a test gives it."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Page:
    body: bytes | str | dict = b""
    kind: str = "text/plain"
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Visit:
    target: str
    headers: dict
    body: bytes

    @property
    def fields(self):
        return dict(parse_qsl(self.body.decode() or urlsplit(self.target).query))


def redirect(location):
    return Page(status=302, headers={"Location": location})


class Site(ThreadingHTTPServer):
    """`pages` maps a path to a Page, or to a function from a Visit to one."""

    def __init__(self, pages, host="127.0.0.1", tls=None):
        super().__init__((host, 0), _Handler)
        self.pages, self.visits, self.port = pages, [], self.server_address[1]
        self.url = f"http://{host}:{self.port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.visits.append(visit := Visit(self.path, dict(self.headers), body))
        page = self.server.pages.get(urlsplit(self.path).path, Page(status=404))
        page = page(visit) if callable(page) else page
        content = json.dumps(page.body) if isinstance(page.body, dict) else page.body
        with suppress(OSError):
            self.send_response(page.status)
            for name, value in {"Content-Type": page.kind, **page.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else content.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
