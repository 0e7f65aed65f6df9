"""Identifies the provider that served a model call, and the model's entry in that provider's price table."""

import re
from functools import lru_cache

lazy from genai_prices.data import providers
lazy from genai_prices.data_snapshot import find_provider_by_id
lazy from genai_prices.types import ModelInfo, Provider

_SELF_HOSTED = re.compile(
    r"ollama|vllm|sglang|llama.?(cpp|file)|lm.?studio|localai|self.?hosted|^(local|tgi|triton|mlx)$", re.IGNORECASE
)
# Client libraries and frameworks report these names for any server, so they do not identify the provider.
_PROTOCOL_PROVIDER_IDS = ("openai", "anthropic", "google")
# As a model name prefix, these may be the author of open weights, as in "google/gemma-3-27b-it".
_AUTHOR_PREFIXES = (*_PROTOCOL_PROVIDER_IDS, "meta", "moonshotai", "mistralai", "deepseek-ai", "zai-org", "coherelabs")
_PROVIDER_ALIASES = {"x_ai": "x-ai", "togetherai": "together", "azure-openai": "azure", "az": "azure"}
# Model name prefixes that only one provider uses.
_PROVIDER_IDS_BY_NAMESPACE = {"accounts/fireworks/": "fireworks", "@cf/": "cloudflare"}
# Models that cannot be self-hosted, by vendor. An unidentified server that returns one is a gateway to the vendor.
_PROPRIETARY_MODELS = {
    "openai": re.compile(r"(ft:)?(gpt-(?!oss)|chatgpt-|o\d+(-|$)|text-embedding-(3|ada)|codex-|computer-use)"),
    "anthropic": re.compile(r"claude-"),
    "google": re.compile(r"gemini-|text-embedding-0"),
    "x-ai": re.compile(r"grok-"),
    "deepseek": re.compile(r"deepseek-(chat|reasoner)$"),
    "mistral": re.compile(r"\w+stral(-\w+)?-latest$"),
    "voyageai": re.compile(r"voyage-"),
    "aws": re.compile(r"(\w+\.)?(anthropic|amazon)\."),
}
_PROVIDER_PREFIX = re.compile(r"([\w.-]+)[/:](.+)")
_NAME_PREFIXES = re.compile(r"^(.*/|(openai|anthropic|google|gemini)[\w-]*:(?=\D))")
# The names by which client libraries route a call. They are listed here so that the price table need not be loaded.
_ROUTING_PREFIXES = re.compile(
    r"""^(
        (openai|anthropic|google|gemini|google-(gla|vertex)|google_(genai|vertexai)|vertex_?ai|azure(_ai|_openai)?
        |(aws_)?bedrock(_converse|/converse)?|openrouter|groq|cerebras|cohere(_chat)?|deepseek|mistral|x-?ai|perplexity
        |together(_?ai)?|fireworks(_ai)?|deepinfra|huggingface|ollama(_chat)?|(hosted_)?vllm|lm_studio|litellm(_proxy)?
        |models|accounts/fireworks|(projects/[^/]+/locations/[^/]+/)?publishers/[^/]+)/
        |(openai(-chat|-responses)?|anthropic|gemini|google([-_](gla|vertex|genai|vertexai))?):(?=\D)
    )+""",
    re.VERBOSE,
)


@lru_cache(maxsize=1024)
def remove_provider_prefix(model: str) -> str:
    """Return the name under which `model` is counted: without a prefix such as "openai/", but with "my-team/"."""
    return _ROUTING_PREFIXES.sub("", model) or model


@lru_cache(maxsize=1024)
def remove_model_prefix(model: str) -> str:
    """Return `model` without any provider or owner, for comparison with the names that other sources give it."""
    return _NAME_PREFIXES.sub("", model) or model


@lru_cache(maxsize=4096)
def find_listed_model(
    provider_name: str, address: str, model: str, response_model: str
) -> tuple[Provider, ModelInfo] | None:
    """Return the provider that served a call and its entry for `response_model` or else `model`, or None."""
    model_names = [name.lower() for name in (response_model, model) if name]
    prefixes = [match[1] for name in model_names if (match := _PROVIDER_PREFIX.match(name))]
    if any(map(_SELF_HOSTED.search, (provider_name, *prefixes))):
        return None
    server = find_serving_provider(provider_name, address, model)
    for name in model_names:
        for provider, candidate in _list_candidates(server, provider_name, address, name):
            if model_info := provider.find_model(candidate, all_providers=providers):
                return provider, model_info
    return None


def find_serving_provider(provider_name: str, address: str, model: str) -> Provider | None:
    """Return the provider that `address`, `provider_name` or a prefix of `model` identifies, in that order."""
    if provider := _find_provider_by_address(address):
        return provider
    if (provider := find_provider_by_name(provider_name)) and provider.id not in _PROTOCOL_PROVIDER_IDS:
        return provider
    for namespace, provider_id in _PROVIDER_IDS_BY_NAMESPACE.items():
        if model.startswith(namespace):
            return find_provider_by_name(provider_id)
    match = _PROVIDER_PREFIX.match(model.lower())
    if match is None or match[1] in _AUTHOR_PREFIXES or (address and match[1] in ("deepseek", "mistral")):
        return None
    # In "mistral:7b" and "gemini-2.5-flash:free", the colon follows a model name and not a provider.
    is_model_name = ":" in match[0][: match.start(2)] and ("-" in match[1] or not re.match(r"[a-z]+[-/]", match[2]))
    provider = None if is_model_name else find_provider_by_name(match[1])
    return None if provider is None or provider.id == "openai" else provider


def find_provider_by_name(name: str) -> Provider | None:
    """Return the provider for a `name` such as "gcp.gemini", "groq.chat" or "fireworks_ai", or None."""
    name = name.lower()
    # The default name of a ScriptedModel is excluded, so that a test does not wait for the table to load.
    if name in ("", "scripted"):
        return None
    first_word = re.split(r"[._]", name)[0]
    provider_id = _PROVIDER_ALIASES.get(name) or _PROVIDER_ALIASES.get(first_word, first_word)
    exact_match = next((provider for provider in providers if provider.id == provider_id), None)
    return exact_match or find_provider_by_id(providers, name) or find_provider_by_id(providers, provider_id)


def _find_provider_by_address(address: str) -> Provider | None:
    if not address:
        return None
    url = f"https://{address.lower()}/"
    return next((provider for provider in providers if re.match(provider.api_pattern, url)), None)


def _list_candidates(
    server: Provider | None, provider_name: str, address: str, model: str
) -> list[tuple[Provider, str]]:
    """Return the providers and names under which `model` may be listed, most specific first."""
    bare_name = remove_model_prefix(model)
    if server is not None:
        match = _PROVIDER_PREFIX.match(model)
        # A suffix such as ":free" selects another price, so only a prefix is removed.
        names = [model, match[2]] if match and find_provider_by_name(match[1]) is server else [model]
        return [(server, name) for name in (*names, bare_name)]
    vendor_names = [vendor for vendor, pattern in _PROPRIETARY_MODELS.items() if pattern.match(bare_name)]
    if not address and model.removeprefix("models/") == bare_name and not bare_name.startswith("gpt-oss"):
        vendor_names.insert(0, provider_name)
    return [(vendor, bare_name) for vendor in map(find_provider_by_name, vendor_names) if vendor]
