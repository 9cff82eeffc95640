"""Searching a user's project, and an embeddings endpoint on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from refold.runtime.index import CodeIndex

MEANINGS = [("car", "automobile"), ("dog", "puppy"), ("money", "cash")]


def opened(user, folder=None, **options):
    """Without embeddings, unless the settings have some: the extra would download a model."""
    settings = [user.home / "config.toml", user.project / ".refold/config.toml"]
    is_chosen = any(path.exists() and "embedding" in path.read_text() for path in settings)
    off = {} if is_chosen else {"REFOLD_EMBEDDING_MODEL": "off"}
    return CodeIndex.open(folder or user.project, environment=user.env | off, **options)


def found(user, query, folder=None):
    with opened(user, folder) as index:
        return [hit.path for hit in index.search(query).hits]


def settle():
    """After this, the files' stamps are trusted."""
    time.sleep(0.06)


def configure(user, text):
    user.home.mkdir(exist_ok=True)
    (user.home / "config.toml").write_text(text)


class Embeddings:
    """Its model knows a few pairs of synonyms. While `gate` is closed, only queries are served."""

    def __init__(self):
        self.texts, self.keys, self.failure, self.padding = [], set(), None, 1
        self.gate = threading.Event()
        self.gate.set()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
                outer.texts += texts
                outer.keys.add(self.headers["Authorization"])
                if "\n" in texts[0]:
                    outer.gate.wait()
                data = [{"index": n, "embedding": outer.vector(t)} for n, t in enumerate(texts)]
                status, body = outer.failure or (200, json.dumps({"data": data[::-1]}))
                self.send_response(status if self.path == "/v1/embeddings" else 404)
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.settings = (
            'embedding_provider = "mine"\nembedding_model = "synonyms"\n[providers.mine]\n'
            f'base_url = "http://127.0.0.1:{self._server.server_port}/v1"\n'
            'key_variable = "MINE_KEY"\n'
        )

    def vector(self, text):
        return [sum(word in text for word in pair) for pair in MEANINGS] + [0] * self.padding

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.gate.set()
        self._server.shutdown()
        self._server.server_close()
