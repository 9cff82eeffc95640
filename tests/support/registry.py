"""A registry on loopback that serves one package, `dep`, to pip, npm, Go and Maven."""

import base64
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WHEEL = "dep-1-py3-none-any.whl"
POM = (
    "<project><modelVersion>4.0.0</modelVersion><groupId>test</groupId><artifactId>dep</artifactId>"
    "<version>1</version><packaging>pom</packaging></project>"
)


@contextmanager
def local_registry():
    """Yield the registry's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = files.get(self.path.strip("/"), b"")
            body = body if isinstance(body, bytes) else body.encode()
            self.send_response(200 if body else 404)
            self.send_header("Content-Type", "text/html" if "simple" in self.path else "data/raw")
            self.send_header("Content-Length", str(len(body)))
            self.send_header(
                "Cache-Control", "no-cache" if "simple" in self.path else "max-age=3600"
            )
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        files = _python() | _node(url) | _go() | {"maven/test/dep/1/dep-1.pom": POM}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield url
        finally:
            server.shutdown()


def tarball(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def integrity(content):
    return f"sha512-{base64.b64encode(hashlib.sha512(content).digest()).decode()}"


def _zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


def _python():
    files = {
        "dep.py": "",
        "dep-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: dep\nVersion: 1\n",
        "dep-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "dep-1.dist-info/RECORD": "dep.py,,\n",
    }
    wheel = _zipped(files)
    link = f'<a href="/{WHEEL}#sha256={hashlib.sha256(wheel).hexdigest()}">{WHEEL}</a>'
    return {WHEEL: wheel, "simple/dep": f"<!DOCTYPE html>{link}"}


def _node(url):
    manifest = {"name": "dep", "version": "1.0.0", "bin": {"dep": "dep.js"}}
    packed = tarball(
        {"package/package.json": json.dumps(manifest), "package/dep.js": "#!/usr/bin/env node\n"}
    )
    manifest["dist"] = {"tarball": f"{url}/npm/dep/-/dep-1.0.0.tgz", "integrity": integrity(packed)}
    listing = {"name": "dep", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}}
    return {"npm/dep": json.dumps(listing), "npm/dep/-/dep-1.0.0.tgz": packed}


def _go():
    module, start = "module example.test/dep\n", "go/example.test/dep/@v"
    top = "example.test/dep@v1.0.0"
    files = {f"{top}/go.mod": module, f"{top}/dep.go": "package dep\n"}
    return {
        f"{start}/list": "v1.0.0\n",
        f"{start}/v1.0.0.info": '{"Version": "v1.0.0"}',
        f"{start}/v1.0.0.mod": module,
        f"{start}/v1.0.0.zip": _zipped(files),
    }
