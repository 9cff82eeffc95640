"""Ask a server which models it has, and what their limits are."""

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.events.values import Model
from refold.runtime.providers.authentication import Identity
from refold.runtime.providers.definitions import Provider
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.wire import count, string

if TYPE_CHECKING:
    from refold.runtime.providers.client import ProviderClient

# Each kind of server has its own names. The first that is present is used.
_WINDOW_FIELDS = (
    "max_model_len",  # vLLM and SGLang
    "loaded_context_length",  # LM Studio
    "meta.n_ctx",  # llama.cpp
    "default_generation_settings.n_ctx",
    "top_provider.context_length",  # OpenRouter
    "context_length",  # Ollama, Moonshot and Together
    "context_window",  # Groq and ChatGPT
    "max_input_tokens",  # Anthropic and LiteLLM
    "max_context_length",  # Mistral
)
_OUTPUT_FIELDS = (
    "top_provider.max_completion_tokens",
    "max_completion_tokens",
    "max_output_tokens",
)
_PLAUSIBLE_TOKENS = range(256, 10**9)


class ServedModel(Struct, frozen=True):
    id: str
    window: int | None
    max_output: int | None


async def served_models(
    client: "ProviderClient", model: Model, identity: Identity, path: str = ""
) -> list[ServedModel]:
    """Return the models of the server that `model` is on. Raise `Failure` if it cannot say.

    `path` replaces the usual `/models`, and starts at the server's root.
    """
    from refold.runtime.providers.client import url_for

    url = url_for(model, "/v1/models" if model.wire == "messages" else "/models")
    if path:
        url = model.base_url.removesuffix("/v1") + path
    if model.wire == "messages":  # Anthropic lists only 20 models by default.
        identity = identity._replace(query={"limit": "1000"} | identity.query)
    try:
        body = msgspec.json.decode(await client.get(model, url, identity))
    except (ValueError, RecursionError):
        body = None
    match body:
        case {"default_generation_settings": _}:  # llama.cpp's one model.
            return [_served(body | {"id": model.id})]
        case {"data": list(entries)} | {"models": list(entries)} | list(entries):
            found = (_served(entry) for entry in entries if isinstance(entry, dict))
            return [each for each in found if 0 < len(each.id) <= 256 and each.id.isprintable()]
    raise Failure("bad_request", f"{url} did not answer with a list of models")


async def with_served_limits(
    client: "ProviderClient", row: Provider, model: Model, identity: Identity
) -> Model:
    """Return `model` with the limits that its server reports, or unchanged if it reports none."""
    try:
        served = await served_models(client, model, identity, row.limits_path)
    except Failure:
        return model
    for each in served:
        if each.window and each.id in (model.id, f"{model.id}:latest"):
            max_output = min(model.max_output, each.max_output or each.window)
            return replace(model, window=each.window, max_output=max_output)
    return model


def _served(entry: dict[str, Any]) -> ServedModel:
    name = string(entry, "id") or string(entry, "slug") or string(entry, "name")
    window, max_output = _first(entry, _WINDOW_FIELDS), _first(entry, _OUTPUT_FIELDS)
    return ServedModel(name.removeprefix("models/"), window, max_output)  # Gemini adds the prefix.


def _first(entry: dict[str, Any], fields: tuple[str, ...]) -> int | None:
    values = (count(entry, *field.split(".")) for field in fields)
    return next((value for value in values if value in _PLAUSIBLE_TOKENS), None)
