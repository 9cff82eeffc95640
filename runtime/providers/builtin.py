"""The built-in providers. docs/providers.md says how far each has been checked."""

from collections.abc import Callable

from msgspec.structs import replace

from refold.events.values import Effort, Wire
from refold.runtime.providers.definitions import (
    Endpoint,
    Fields,
    Levels,
    Listing,
    Prices,
    Provider,
    Tariff,
)

_PRICES_AS_OF = "2026-12-21"
_MILLION = 1_000_000
_NO_CHARGE = Tariff(Prices(0, 0, 0, 0))  # A subscription, or the user's own machine.
_FILLER = "(no reasoning)"
_NO_THINKING = {"thinking": {"type": "disabled"}}
_ALWAYS_THINKS: dict[Effort, str] = {"off": "low"}
_CACHE_ALL = {"cache_control": {"type": "ephemeral"}}  # Marks the request's last block.
# China's public holidays that fall on weekdays. Renew them with the prices.
_CHINESE_HOLIDAYS = frozenset(
    f"2027-{month:02}-{day:02}"
    for month, days in {
        1: (1,),
        2: (5, 8, 9, 10, 11, 12),
        4: (5,),
        5: (3, 4, 5),
        6: (9,),
        9: (15,),
        10: (1, 4, 5, 6, 7),
    }.items()
    for day in days
)


def _usd(
    input: float,
    cache_read: float,
    output: float,
    write: float | None = None,
    long: tuple[int, float, float] | None = None,
) -> Tariff:
    return Tariff(Prices(input, cache_read, write or input, output), _PRICES_AS_OF, long)


def _levels(off: Fields, at: Callable[[str], Fields]) -> Levels:
    return {"off": off} | {level: at(level) for level in ("low", "high", "xhigh", "max")}


def _on_or_off(on: Fields) -> Levels:
    return _levels(_NO_THINKING, lambda level: {"thinking": {"type": "enabled", **on}})


def _variant(row: Provider, name: str, title: str, address: str, tariff: Tariff | None) -> Provider:
    """The same models at another address, and paid for in another way."""
    wire, endpoint = next(iter(row.endpoints.items()))
    return replace(
        with_listings(row, lambda listing: replace(listing, tariff=tariff)),
        name=name,
        title=title,
        aliases=(),
        endpoints={wire: replace(endpoint, address=address)},
    )


def with_listings(row: Provider, change: Callable[[Listing], Listing]) -> Provider:
    return replace(
        row,
        models={name: change(listing) for name, listing in row.models.items()},
        families={start: change(listing) for start, listing in row.families.items()},
        unlisted=change(row.unlisted),
    )


def _reasoning_effort(level: str) -> Fields:
    return {"reasoning_effort": level}


def _reasoning(level: str) -> Fields:
    return {"reasoning": {"effort": level}}


def _deepseek(input: float, cache_read: float, output: float, *, vision: bool) -> Listing:
    peak = _usd(input, cache_read, output)
    tariff = replace(peak, peak_hours=(1, 2, 3, 6, 7, 8, 9), holidays=_CHINESE_HOLIDAYS)
    return Listing(_MILLION, 384_000, tariff, vision)


_FLASH = _deepseek(0.30, 0.006, 1.20, vision=True)
_DEEPSEEK = Provider(
    name="deepseek",
    title="DeepSeek",
    key_variables=("DEEPSEEK_API_KEY",),
    endpoints={
        "responses": Endpoint(
            "https://api.deepseek.com",
            _levels(_reasoning("none"), _reasoning),
            reasoning_filler=_FILLER,
            freeform_tools=True,
        ),
        "chat": Endpoint(
            "https://api.deepseek.com",
            _levels(_NO_THINKING, _reasoning_effort),
            reasoning_filler=_FILLER,
        ),
        "messages": Endpoint(
            "https://api.deepseek.com/anthropic",
            _levels(_NO_THINKING, lambda level: {"output_config": {"effort": level}}),
            reasoning_filler=_FILLER,
        ),
    },
    models={
        "deepseek-flash": _FLASH,
        "deepseek-v4-pro": _deepseek(1.32, 0.044, 3.96, vision=False),
    },
    families={"deepseek-v4-flash": _FLASH},  # Retired, and now another name for Flash.
    unlisted=Listing(_MILLION, 64_000),
    effort="max",
    cheap_summaries=True,
)


def _gpt(input: float, cache_read: float, output: float, *, always_thinks: bool = False) -> Listing:
    tariff = _usd(input, cache_read, output, input * 1.25, (272_000, 2, 1.5))
    return Listing(272_000, 128_000, tariff, instead=_ALWAYS_THINKS if always_thinks else {})


_ENCRYPTED = {"include": ["reasoning.encrypted_content"]}
_OPENAI_RESPONSES = Endpoint(
    "https://api.openai.com/v1",
    _levels(
        _reasoning("none"),
        lambda level: {"reasoning": {"effort": level, "summary": "auto"}, **_ENCRYPTED},
    ),
    {"store": False},
    signed_reasoning=True,
    freeform_tools=True,
    developer_prompt=True,
    cache_key=True,
)
_OPENAI = Provider(
    name="openai",
    title="OpenAI",
    key_variables=("OPENAI_API_KEY",),
    endpoints={
        "responses": _OPENAI_RESPONSES,
        "chat": Endpoint(
            _OPENAI_RESPONSES.address,
            _levels(_reasoning_effort("none"), _reasoning_effort),
            max_output_field="max_completion_tokens",
            signed_reasoning=True,
            cache_key=True,
        ),
    },
    models={
        "gpt-6.2-sol": _gpt(2, 0.10, 10, always_thinks=True),
        "gpt-6.3-astra": _gpt(8, 0.40, 40, always_thinks=True),
        "gpt-6.1-terra": _gpt(1, 0.05, 5),
        "gpt-6-luna": _gpt(0.10, 0.01, 0.50),
        "gpt-5.6-sol": _gpt(4, 0.40, 20),
    },
    families={
        "gpt-4": Listing(128_000, 16_384, levels={}),
        "gpt-5.6": Listing(272_000, 128_000),
        "gpt-5.": Listing(272_000, 128_000, instead={"off": "low", "max": "xhigh"}),
        "gpt-5": Listing(272_000, 128_000, instead={"off": "low", "max": "high"}),
    },
    unlisted=Listing(272_000, 64_000, instead=_ALWAYS_THINKS),
)
_CHATGPT = replace(
    _variant(_OPENAI, "chatgpt", "OpenAI, ChatGPT plan", _OPENAI_RESPONSES.address, _NO_CHARGE),
    aliases=("openai-codex",),
    key_variables=(),
    sign_in=True,
    endpoints={"responses": replace(_OPENAI_RESPONSES, max_output_field="")},
)


def _claude(tariff: Tariff | None, *, always_thinks: bool = True) -> Listing:
    instead = _ALWAYS_THINKS if always_thinks else {}
    return Listing(_MILLION, 128_000, tariff, instead=instead, bound_signatures=True)


def _adaptive(**thinking: str) -> Levels:
    on = {"thinking": {"type": "adaptive", **thinking}}
    return _levels(_NO_THINKING, lambda level: {**on, "output_config": {"effort": level}})


_BUDGETS: Levels = {
    level: {"thinking": {"type": "enabled", "budget_tokens": tokens}}
    for level, tokens in (("low", 2048), ("high", 16_000), ("max", 32_000))
}
_CLAUDE_4_5 = Listing(200_000, 64_000, levels=_BUDGETS)
_ANTHROPIC = Provider(
    name="anthropic",
    title="Anthropic",
    key_variables=("ANTHROPIC_API_KEY",),
    endpoints={
        "messages": Endpoint(
            "https://api.anthropic.com",
            _adaptive(display="summarized"),
            _CACHE_ALL,
            signed_reasoning=True,
            cache_marks=True,
        )
    },
    models={
        "claude-sonnet-5-6": _claude(_usd(2, 0.10, 10, 2.50)),
        "claude-sonnet-5-5": _claude(_usd(2, 0.10, 10, 2.50)),
        "claude-opus-5-6": _claude(_usd(4, 0.20, 20, 5)),
        "claude-opus-5-5": _claude(_usd(4, 0.20, 20, 5)),
        "claude-fable-5-2": _claude(_usd(8, 0.20, 40, 10)),
        "claude-haiku-5-5": _claude(
            _usd(0.10, 0.01, 0.50, 0.125, (100_000, 5, 5)), always_thinks=False
        ),
        "claude-haiku-4-5": replace(_CLAUDE_4_5, tariff=_usd(1, 0.10, 5, 1.25)),
    },
    families={f"claude-{size}-4-5": _CLAUDE_4_5 for size in ("haiku", "sonnet", "opus")},
    unlisted=replace(_claude(None), window=200_000, max_output=64_000),
)

_ROUTED_CLAUDE = replace(_ANTHROPIC.unlisted, options=_CACHE_ALL)
_OPENROUTER = Provider(
    name="openrouter",
    title="OpenRouter",
    key_variables=("OPENROUTER_API_KEY",),
    endpoints={
        "chat": Endpoint("https://openrouter.ai/api/v1", _levels(_reasoning("none"), _reasoning))
    },
    models={
        "deepseek/deepseek-v4.1-flash": Listing(_MILLION, 64_000),
        "anthropic/claude-sonnet-5.6": replace(_ROUTED_CLAUDE, window=_MILLION),
        "moonshotai/kimi-k3.1-pro": Listing(1_048_576, 64_000, instead=_ALWAYS_THINKS),
        "z-ai/glm-5.1": Listing(200_000, 64_000, vision=False),
    },
    families={"anthropic/": _ROUTED_CLAUDE},
    unlisted=Listing(128_000, 32_000),
    reports_cost=True,
)


def _glm(tariff: Tariff | None, *, vision: bool = True) -> Listing:
    return Listing(_MILLION, 131_072, tariff, vision, _ALWAYS_THINKS)


_KEEP_THINKING = {"clear_thinking": False}
_OLDER_GLM = Listing(200_000, 32_000, levels=_on_or_off(_KEEP_THINKING))
_ZAI = Provider(
    name="zai",
    title="Z.AI",
    aliases=("glm",),
    key_variables=("ZAI_API_KEY", "ZHIPU_API_KEY", "GLM_API_KEY"),
    endpoints={
        "chat": Endpoint(
            "https://api.z.ai/api/paas/v4",
            _levels(
                _NO_THINKING,
                lambda level: _on_or_off(_KEEP_THINKING)[level] | _reasoning_effort(level),
            ),
        )
    },
    models={
        "glm-5.4": _glm(_usd(1.40, 0.26, 4.40)),
        "glm-5.3": _glm(_usd(1.40, 0.26, 4.40), vision=False),
        "glm-5.3-flash": _glm(_usd(0.15, 0.03, 0.50)),
        "glm-5.1": replace(
            _OLDER_GLM,
            max_output=131_072,
            tariff=replace(_usd(1.40, 0.26, 4.40), as_of="2026-07-02"),
            vision=False,
        ),
    },
    families={"glm-4": _OLDER_GLM},
    unlisted=replace(_glm(None), window=200_000, max_output=64_000),
)


def _zai(suffix: str, title: str, address: str, tariff: Tariff | None) -> Provider:
    row = _variant(_ZAI, f"zai-{suffix}", f"Z.AI, {title}", address, tariff)
    return replace(row, aliases=(f"glm-{suffix}",))


def _k3(tariff: Tariff | None) -> Listing:
    return Listing(1_048_576, 131_072, tariff, instead=_ALWAYS_THINKS)


_K2 = Listing(262_144, 65_536, levels=_on_or_off({}))
_MOONSHOT = Provider(
    name="moonshot",
    title="Moonshot (Kimi)",
    aliases=("kimi",),
    key_variables=("MOONSHOT_API_KEY",),
    endpoints={
        "chat": Endpoint(
            "https://api.moonshot.ai/v1",
            _levels(_NO_THINKING, _reasoning_effort),
            reasoning_filler=_FILLER,
        )
    },
    models={
        "kimi-k3.1-pro": _k3(_usd(2, 0.20, 10)),
        "kimi-k3": _k3(_usd(3, 0.30, 15)),
        "kimi-k2.7-code": replace(_K2, tariff=_usd(0.95, 0.19, 4), instead=_ALWAYS_THINKS),
        "kimi-k2.6": replace(_K2, tariff=_usd(0.95, 0.16, 4), levels=_on_or_off({"keep": "all"})),
    },
    families={"kimi-k2": _K2},
    unlisted=replace(_k3(None), window=262_144, max_output=32_768),
)
_KIMI_CODING = replace(
    _variant(
        _MOONSHOT, "kimi-coding", "Kimi For Coding", "https://api.kimi.com/coding/v1", _NO_CHARGE
    ),
    key_variables=("KIMI_API_KEY",),
    models={
        "kimi-for-coding": replace(_k3(_NO_CHARGE), max_output=32_768),
        "k3.1-pro": _k3(_NO_CHARGE),
        "k3": _k3(_NO_CHARGE),
    },
)

_M2 = Listing(204_800, 131_072, vision=False, instead=_ALWAYS_THINKS, levels={})
_MINIMAX = Provider(
    name="minimax",
    title="MiniMax",
    key_variables=("MINIMAX_API_KEY",),
    endpoints={"messages": Endpoint("https://api.minimax.io/anthropic", _adaptive())},
    models={
        "MiniMax-M4": Listing(_MILLION, 262_144, _usd(0.80, 0.05, 3.10), instead=_ALWAYS_THINKS),
        "MiniMax-M3.1-Flash": Listing(
            _MILLION, 524_288, _usd(0.15, 0.015, 0.60), instead=_ALWAYS_THINKS
        ),
        "MiniMax-M3": Listing(_MILLION, 524_288, _usd(0.30, 0.06, 1.20, long=(512_000, 2, 2))),
        "MiniMax-M2.7": replace(_M2, tariff=_usd(0.30, 0.06, 1.20, 0.375)),
    },
    families={"MiniMax-M2": _M2},
    unlisted=Listing(204_800, 64_000, instead=_ALWAYS_THINKS),
)

_GROK = Listing(256_000, 30_000, instead={"off": "low", "max": "xhigh"})
_XAI = Provider(
    name="xai",
    title="xAI",
    key_variables=("XAI_API_KEY",),
    endpoints={
        "responses": Endpoint(
            "https://api.x.ai/v1",
            _levels(_reasoning("none"), lambda level: _reasoning(level) | _ENCRYPTED),
            {"store": False},
            signed_reasoning=True,
        ),
        "chat": Endpoint(
            "https://api.x.ai/v1",
            _levels(_reasoning_effort("none"), _reasoning_effort),
            signed_reasoning=True,
        ),
    },
    models={
        "grok-4.7": Listing(
            500_000, 128_000, _usd(2, 0.50, 6, long=(200_000, 2, 2)), instead=_GROK.instead
        ),
        "grok-4.3": Listing(
            _MILLION, 30_000, _usd(1.25, 0.20, 2.50, long=(200_000, 2, 2)), instead={"max": "xhigh"}
        ),
    },
    unlisted=_GROK,
    reports_cost=True,
)


def _if_asked(at: Callable[[str], Fields]) -> Levels:
    """A server that we do not know may refuse the field, so the default effort sends none."""
    return {"off": at("none"), "low": at("low"), "max": at("high")}


# What a provider in the user's settings starts from.
COMPATIBLE: dict[Wire, Endpoint] = {
    "chat": Endpoint("", _if_asked(_reasoning_effort)),
    "responses": Endpoint("", _if_asked(_reasoning), {"store": False}, signed_reasoning=True),
    "messages": Endpoint("", {"off": _NO_THINKING}, signed_reasoning=True),
}


def _local(name: str, title: str, port: int, off: Fields, *models: str) -> Provider:
    listing, chat = Listing(32_768, 8192, _NO_CHARGE), COMPATIBLE["chat"]
    endpoint = Endpoint(f"http://localhost:{port}/v1", chat.levels | {"off": off})
    return Provider(
        name=name,
        title=title,
        endpoints={"chat": endpoint},
        models=dict.fromkeys(models, listing),
        unlisted=listing,
    )


_TEMPLATE_OFF = {"chat_template_kwargs": {"enable_thinking": False}}

# With no default saved, the first that has a key is used.
KNOWN = (
    _DEEPSEEK,
    _OPENAI,
    _CHATGPT,
    _ANTHROPIC,
    _OPENROUTER,
    _ZAI,
    _zai("coding", "Coding Plan", "https://api.z.ai/api/coding/paas/v4", _NO_CHARGE),
    _zai("cn", "China", "https://open.bigmodel.cn/api/paas/v4", None),
    _zai(
        "coding-cn", "Coding Plan, China", "https://open.bigmodel.cn/api/coding/paas/v4", _NO_CHARGE
    ),
    _MOONSHOT,
    _variant(_MOONSHOT, "moonshot-cn", "Moonshot, China", "https://api.moonshot.cn/v1", None),
    _KIMI_CODING,
    _MINIMAX,
    _variant(_MINIMAX, "minimax-cn", "MiniMax, China", "https://api.minimaxi.com/anthropic", None),
    _XAI,
    _local("ollama", "Ollama", 11434, _reasoning_effort("none")),
    # It serves the model that it was started with, whatever the request names.
    replace(_local("llamacpp", "llama.cpp", 8080, _TEMPLATE_OFF, "local"), aliases=("llama.cpp",)),
    _local("vllm", "vLLM", 8000, _TEMPLATE_OFF),
)
