"""Searching a user's project, and an embeddings endpoint on loopback."""

import json
import threading
import time

from refold.runtime.index import CodeIndex
from support.web import Page, Site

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


def wait_for_stable_stamps():
    """After this, the files' stamps are trusted."""
    time.sleep(0.06)


class Embeddings(Site):
    """Its model knows a few pairs of synonyms. While `gate` is closed, only queries are served."""

    def __init__(self):
        super().__init__({"/v1/embeddings": self._embed})
        self.texts, self.keys, self.failure, self.padding = [], set(), None, 1
        self.gate = threading.Event()
        self.gate.set()
        self.settings = (
            'embedding_provider = "mine"\nembedding_model = "synonyms"\n[providers.mine]\n'
            f'base_url = "{self.url}/v1"\nkey_variable = "MINE_KEY"\n'
        )

    def _embed(self, visit):
        texts = json.loads(visit.body)["input"]
        self.texts += texts
        self.keys.add(visit.headers.get("Authorization"))
        if "\n" in texts[0]:
            self.gate.wait()
        data = [{"index": n, "embedding": self._vector(text)} for n, text in enumerate(texts)]
        status, body = self.failure or (200, {"data": data[::-1]})
        return Page(body, "application/json", status)

    def _vector(self, text):
        return [sum(word in text for word in pair) for pair in MEANINGS] + [0] * self.padding

    def __exit__(self, *_):
        self.gate.set()
        super().__exit__()
