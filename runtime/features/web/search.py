"""Search the web with the user's SearXNG server, or else with the provider's own search."""

from collections.abc import Callable

import msgspec
from msgspec import Struct

from refold.events.errors import RefoldError
from refold.events.types import ServiceCharged
from refold.events.values import Model
from refold.runtime.project.keys import Keys
from refold.runtime.providers import http_client

_DEEPSEEK_QUERY_CHARS = 128
_DEEPSEEK_PRICE = 0.00075  # US dollars per search, as DeepSeek's users reported it in 2026.


class WebResult(Struct, frozen=True):
    url: str = ""
    title: str | None = None
    summary: str | None = None  # DeepSeek writes this for models, and a short snippet for display.
    snippet: str | None = None
    content: str | None = None  # The field that SearXNG uses.
    date: str | None = None

    @property
    def text(self) -> str:
        lines = (self.title, self.url, self.date, self.summary or self.snippet or self.content)
        return "\n".join(" ".join(line.split()) for line in lines if line)


class _Results(Struct):
    results: list[WebResult]


async def search(
    query: str,
    count: int,
    model: Model,
    keys: Keys,
    searxng_url: str | None,
    charge: Callable[[ServiceCharged], object],
) -> list[WebResult]:
    """Return the results. `charge` is called if the search was paid for."""
    client = http_client.HttpClient(keys.command_environment)
    if searxng_url:
        address = searxng_url.rstrip("/").removesuffix("/search") + "/search"
        answer = await client.ask("GET", address, params={"q": query, "format": "json"})
        if answer.status == 403:
            raise RefoldError("SearXNG refused. Its settings.yml must list json in search.formats.")
    elif model.provider == "deepseek":
        answer = await _ask_deepseek(client, query, count, model, keys)
        if answer.status == 200:
            charge(ServiceCharged(service="deepseek/web-search", cost=_DEEPSEEK_PRICE))
    else:
        raise RefoldError(
            f"refold knows no search service for {model.provider}. web_fetch still works. "
            "The user can name a SearXNG server with `refold config set searxng_url URL`."
        )
    if answer.status != 200:
        raise RefoldError(f"The search service answered with status {answer.status}.")
    try:
        return msgspec.json.decode(answer.body, type=_Results).results[:count]
    except (ValueError, RecursionError):
        raise RefoldError("The search service's answer is not a list of results.") from None


async def _ask_deepseek(
    client: http_client.HttpClient, query: str, count: int, model: Model, keys: Keys
) -> http_client.HttpResponse:
    if len(query) > _DEEPSEEK_QUERY_CHARS:
        raise RefoldError(f"A query can have at most {_DEEPSEEK_QUERY_CHARS} characters.")
    # The key goes only where the session already sends it.
    root = model.base_url.removesuffix("/v1").removesuffix("/anthropic")
    identity = await keys.identity(model.provider, "chat")
    return await client.ask(
        "POST",
        f"{root}/v1/tools/search",
        headers=identity.headers,
        params=identity.query or None,
        json={"query": query, "count": count, "need_content": False},
    )
