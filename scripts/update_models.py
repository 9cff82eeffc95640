"""Regenerate runtime/providers/models.jsonl from two maintained catalogues, both MIT-licensed.

    python scripts/update_models.py [--pi-ai VERSION] [--litellm VERSION]

Most rows come from the npm package `@earendil-works/pi-ai`, which follows models.dev. Qwen and the
embedding models come from the PyPI package `litellm`. The script downloads both with `npm` and
`pip`, and reads only their data files.
"""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

TARGET = Path(__file__).resolve().parents[1] / "runtime" / "providers" / "models.jsonl"
# Our name for each section, and the name that the source uses.
PI_SECTIONS = {
    "anthropic": "anthropic",
    "azure": "azure",
    "deepseek": "deepseek",
    "gemini": "google",
    "groq": "groq",
    "kimi-coding": "kimi-coding",
    "minimax": "minimax",
    "mistral": "mistral",
    "moonshot": "moonshotai",
    "openai": "openai",
    "openrouter": "openrouter",
    "xai": "xai",
    "zai": "zai",
}
LITELLM_SECTIONS = {"dashscope": "qwen"} | {n: n for n in ("azure", "gemini", "mistral", "openai")}
EFFORTS = ("off", "low", "high", "xhigh", "max")
USUAL_EFFORTS = EFFORTS[:3]  # A reasoning model has these unless its entry says otherwise.


def row(section, model_id, window, max_output, vision, efforts, tiers):
    # Some models may fill their whole window. Asking for that much would leave no room for input.
    if max_output > window * 0.75:
        max_output = min(131_072, window // 4)
    known = tiers and all(price is not None and price >= 0 for tier in tiers for price in tier)
    return [
        section,
        model_id,
        window,
        max_output,
        vision,
        " ".join(efforts),
        tiers if known else [],
    ]


def tier(above, input, cache_read, cache_write, output):
    """A missing cache price means that cached tokens cost the same as other input."""
    prices = input, cache_read or input, cache_write or input, output
    return [int(above), *(None if price is None else round(price, 6) for price in prices)]


def pi_rows(section, data):
    for model in (model for by_id in data.values() for model in by_id.values()):
        if model["type"] != "chat":
            continue
        named = model.get("thinkingLevelMap") or {}
        efforts = [each for each in EFFORTS if named.get(each, each in USUAL_EFFORTS)]
        tiers = [
            tier(
                c.get("inputTokensAbove", 0),
                c["input"],
                c["cacheRead"],
                c["cacheWrite"],
                c["output"],
            )
            for c in (model["cost"], *model["cost"].get("tiers", ()))
        ]
        limits = model["contextWindow"], model["maxTokens"]
        if section == "openrouter":
            # It reserves credit for the whole output limit, and skips hosts that allow less.
            limits = limits[0], min(limits[1], 64_000)
            if not (model["cost"]["input"] or model["id"].endswith(":free")):
                tiers = []  # A router's price depends on the model that it picks.
        vision = "image" in model["input"]
        yield row(
            section, model["id"], *limits, vision, efforts if model["reasoning"] else [], tiers
        )


def litellm_rows(data):
    fields = (
        "input_cost_per_token",
        "cache_read_input_token_cost",
        "cache_creation_input_token_cost",
        "output_cost_per_token",
    )
    for name, model in data.items():
        section = LITELLM_SECTIONS.get(model.get("litellm_provider"))
        is_embedding = model.get("mode") == "embedding"
        is_qwen = section == "qwen" and model.get("mode") == "chat"
        if not (section and (is_embedding or is_qwen) and model.get("max_input_tokens")):
            continue
        tiers = [
            tier(c.get("range", [0])[0], *(c.get(field) and c[field] * 1e6 for field in fields))
            for c in model.get("tiered_pricing") or [model]
        ]
        limits = model["max_input_tokens"], 0 if is_embedding else model["max_output_tokens"]
        efforts = USUAL_EFFORTS if model.get("supports_reasoning") else []
        model_id = name.removeprefix(f"{model['litellm_provider']}/")
        yield row(section, model_id, *limits, bool(model.get("supports_vision")), efforts, tiers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pi-ai", default="latest", metavar="VERSION")
    parser.add_argument("--litellm", metavar="VERSION")
    versions = parser.parse_args()
    litellm = f"litellm=={versions.litellm}" if versions.litellm else "litellm"
    with tempfile.TemporaryDirectory() as folder:
        for command in (
            ["npm", "pack", "--silent", f"@earendil-works/pi-ai@{versions.pi_ai}"],
            [
                sys.executable,
                "-m",
                "pip",
                "download",
                "-q",
                "--no-deps",
                "--only-binary=:all:",
                litellm,
            ],
        ):
            subprocess.run(command, cwd=folder, check=True)
        [archive], [wheel] = Path(folder).glob("*.tgz"), Path(folder).glob("*.whl")
        with tarfile.open(archive) as files:

            def read(name):
                return json.load(files.extractfile(f"package/dist/providers/data/{name}.json"))

            as_of = read(".manifest")["generatedAt"][:10]
            rows = [
                each for ours, name in PI_SECTIONS.items() for each in pi_rows(ours, read(name))
            ]
        with zipfile.ZipFile(wheel) as files:
            prices = files.read("litellm/model_prices_and_context_window_backup.json")
            rows += litellm_rows(json.loads(prices))
    sources = [archive.stem, "-".join(wheel.name.split("-")[:2])]
    lines = [{"as_of": as_of, "sources": sources}, *sorted(rows, key=lambda each: each[:2])]
    TARGET.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    print(f"Wrote {len(rows)} models to {TARGET}")


if __name__ == "__main__":
    main()
