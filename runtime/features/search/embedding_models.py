"""Turn text into vectors with a local ONNX model or an OpenAI-compatible endpoint."""

import atexit
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
from msgspec import Struct

from refold.events.errors import RefoldError, UsageError
from refold.events.history import estimate_tokens
from refold.events.values import Usage
from refold.runtime.config.settings import Settings
from refold.runtime.project.keys import Keys
from refold.runtime.providers.addresses import valid_address
from refold.runtime.providers.catalog import providers
from refold.runtime.providers.network import is_loopback
from refold.runtime.providers.prices import cost
from refold.runtime.providers.wire import count

if TYPE_CHECKING:
    from refold.runtime.providers.http_client import HttpResponse
from refold.sandbox.files.safe_read import file_stamp

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
OFF = "off"
_LOCAL_NEEDS = ("numpy", "onnxruntime", "tokenizers", "huggingface_hub")
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_TOKENS = 192

# Python aborts if it exits while a thread is inside the runtime, so the exit waits for this.
_IN_NATIVE_CODE = threading.Lock()
atexit.register(_IN_NATIVE_CODE.acquire)


OnCharge = Callable[[str, float | None], None]  # Takes a paid service's name and the cost.


class EmbeddingModel(Protocol):
    name: str  # The key under which its vectors are stored.

    def load(self) -> None: ...

    def embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]: ...


def chosen(
    settings: Settings, keys: Keys, charge: OnCharge = lambda service, cost: None
) -> EmbeddingModel | None:
    """Return the configured model without loading it. Raise UsageError for bad settings."""
    name, provider = settings.values.embedding_model, settings.values.embedding_provider
    is_installed = all(map(find_spec, ("numpy",) if provider else _LOCAL_NEEDS))
    if name == OFF or not (name or provider or is_installed):
        return None
    if not is_installed:
        raise UsageError(
            "embeddings need an extra. In refold's folder: pip install '.[embeddings]'"
        )
    if provider:
        return EmbeddingEndpoint(provider, name, settings, keys, charge)
    return LocalModel(name or DEFAULT_MODEL)


class LocalModel:
    """A sentence-transformers model in ONNX form, with mean pooling."""

    def __init__(self, source: str) -> None:
        self._source, self.name = os.path.expanduser(source), source
        if os.path.isabs(self._source):
            stamps = (file_stamp(f"{self._source}/{file}") for file in _WEIGHTS)
            self.name = f"{source} {hash(tuple(stamps))}"
        elif source.startswith("."):
            raise UsageError("embedding_model takes a folder's full path, or a hub model's name")

    def load(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            vocabulary, weights = self._file("tokenizer.json"), self._file(*_WEIGHTS)
            with _IN_NATIVE_CODE:
                tokenizers = import_module("tokenizers")
                self._encode = partial(
                    tokenizers.Tokenizer.from_file(vocabulary).compile().encode,
                    padding=None,
                    truncation=tokenizers.Truncation(max_length=_TOKENS),
                )
                runtime = import_module("onnxruntime")
                options = runtime.SessionOptions()
                options.log_severity_level = 4
                # It works in the background, and the user's own commands need cores too.
                options.intra_op_num_threads = max(1, min(4, (os.cpu_count() or 1) // 2))
                self._session = runtime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        except Exception as error:  # These libraries' errors have no narrower class in common.
            raise RefoldError(f"cannot load {self._source}: {_briefly(error)}") from None

    def embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        try:
            # Embed one at a time. On a CPU a batch is no quicker, and its padding takes time.
            return [self._vector(text) for text in texts]
        except Exception as error:
            raise RefoldError(f"cannot run {self._source}: {_briefly(error)}") from None

    def _vector(self, text: str) -> Any:
        import numpy as np

        with _IN_NATIVE_CODE:
            ids = np.array([self._encode(text).ids], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
            wanted = [each.name for each in self._session.get_inputs()]
            given = {name: inputs.get(name, np.zeros_like(ids)) for name in wanted}
            return self._session.run(None, given)[0][0].mean(axis=0).tolist()

    def _file(self, *names: str) -> str:
        """Return the first of these files that the model has, downloading only if needed."""
        if os.path.isabs(self._source):
            paths = (Path(self._source, name) for name in names)
            found = next((str(path) for path in paths if path.is_file()), None)
        else:
            found = _from_the_hub(self._source, names)
        if not found:
            raise RefoldError(f"it has no {' or '.join(names)}")
        return found


def _from_the_hub(model: str, names: Sequence[str]) -> str | None:
    hub, errors = import_module("huggingface_hub"), import_module("huggingface_hub.errors")
    for name in names:
        if isinstance(cached := hub.try_to_load_from_cache(model, name), str):
            return cached
    utils = import_module("huggingface_hub.utils")
    utils.disable_progress_bars()  # They would be drawn over the terminal.
    utils.logging.set_verbosity_error()
    for name in names:
        with suppress(errors.RemoteEntryNotFoundError):
            return str(hub.hf_hub_download(model, name))
    return None


class _Embedding(Struct):
    embedding: list[float]
    index: int = 0


class _Embeddings(Struct):
    data: list[_Embedding]
    usage: Any = None


class EmbeddingEndpoint:
    """A configured provider's embeddings API. Its key is found and masked like any other."""

    def __init__(
        self, provider: str, model: str | None, settings: Settings, keys: Keys, charge: OnCharge
    ) -> None:
        place, row = settings.sources["embedding_provider"], providers(settings).get(provider)
        endpoint = row and (row.endpoints.get("chat") or row.endpoints.get("responses"))
        if not (row and endpoint) or row.sign_in:
            raise UsageError(f"{place}: {provider[:60]!r} is not an OpenAI-compatible provider")
        if not model:
            raise UsageError(f"{place}: embedding_provider needs an embedding_model too")
        self._provider, self._model, self._keys = row.name, model, keys
        self._charge, self._tariff = charge, row.listing(model).tariff
        address = valid_address(endpoint.address, row, row.address_variable or place)
        self._is_free = not row.needs_key and is_loopback(address)
        self._address = f"{address}/embeddings"
        self.name = f"{model} at {self._address}"

    def load(self) -> None:
        self._keys.for_provider(self._provider)  # Fail early if there is no key.

    def embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        from anyio.from_thread import start_blocking_portal

        with start_blocking_portal() as portal:  # The caller's thread may have a loop of its own.
            answer = portal.call(self._post, texts)
        if answer.status != 200:
            said = self._keys.secrets.mask(answer.body.decode(errors="replace"))
            raise RefoldError(f"{self._address} answered {answer.status}: {_briefly(said)}")
        with suppress(msgspec.DecodeError):
            reply = msgspec.json.decode(answer.body, type=_Embeddings)
            self._bill(count(reply.usage, "total_tokens") or estimate_tokens("".join(texts)))
            data = reply.data
            vectors = [each.embedding for each in sorted(data, key=lambda each: each.index)]
            if len(vectors) == len(texts) and len(set(map(len, vectors))) == 1 and vectors[0]:
                return vectors
        raise RefoldError(f"{self._address} did not answer with one vector for each text")

    async def _post(self, texts: Sequence[str]) -> "HttpResponse":
        from refold.runtime.providers.http_client import HttpClient

        identity = await self._keys.identity(self._provider, "chat")
        return await HttpClient(self._keys.command_environment).ask(
            "POST",
            self._address,
            headers=identity.headers,
            params=identity.query or None,
            json={"model": self._model, "input": list(texts)},
        )

    def _bill(self, tokens: int) -> None:
        price = self._tariff and self._tariff.prices
        spent = cost(price, Usage(tokens)) if price else None
        if spent or (spent is None and not self._is_free):
            self._charge(f"{self._provider}/{self._model}", spent)


def _briefly(problem: object) -> str:
    return " ".join(str(problem)[:300].split())
