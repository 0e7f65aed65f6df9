"""Reads the inputs of a model call's price from a third-party span, in every convention's and library's spelling."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import orjson

from adktrace.semconv import attributes as names
from adktrace.semconv.count_names import identify_count
from adktrace.semconv.step_record import Attributes, StepRecord
from adktrace.semconv.values import parse_cost, parse_count, parse_text

# A count's name follows this prefix in a key, or is a dotted path in one of the JSON objects below.
_search_count_prefix = re.compile(r"(?:^|\.)(?:usage|token_count|token_usage|usage_metadata)\.").search
_STANDARD_COUNT_KEYS = (names.INPUT_TOKENS, names.OUTPUT_TOKENS)
_PROVIDER_METADATA_KEY = "ai.response.providerMetadata"
_LANGFUSE_USAGE_KEY = "langfuse.observation.usage_details"
_USAGE_OBJECT_KEYS = (_LANGFUSE_USAGE_KEY, "mlflow.chat.tokenUsage", "langsmith.metadata.usage_metadata")

_is_service_tier_key = re.compile(r"service_?[tT]ier$").search
_is_address_key = re.compile(r"(?:^|\.)(?:api_base|base_url|net\.peer\.name|url\.full|http\.url)$").search
_METADATA_KEYS = (_PROVIDER_METADATA_KEY, "llm.invocation_parameters", "langfuse.observation.model.parameters")

_COST_KEYS = (names.COST, "llm.cost.total", "operation.cost")
# The libraries that write these keys report 0 for a model whose price they do not know.
_NONZERO_COST_KEYS = (
    "gen_ai.usage.cost",
    "gen_ai.usage.total_cost",
    "gen_ai.cost.total_cost",
    "gen_ai.cost.total_tokens",
    "litellm.cost.total",
    "llm.usage.total_cost",
)
_COST_OBJECT_KEYS = ("langfuse.observation.cost_details", "mlflow.llm.cost", "langsmith.metadata.usage_metadata")
_OPERATION_KEYS = (
    names.OPERATION,
    "openinference.span.kind",
    "llm.request.type",
    "ai.operationId",
    "langfuse.observation.type",
    "langsmith.span.kind",
    "mlflow.spanType",
)


def parse_usage(attributes: Attributes, record: StepRecord) -> None:
    """Set the token counts, service tier, server address and reported cost of the model step `record`."""
    counts = _parse_counts(attributes)
    record.input_tokens, record.output_tokens = counts.get("input_tokens"), counts.get("output_tokens")
    if record.output_tokens is None and is_embedding_call(attributes):
        record.input_tokens = counts.get("input_tokens", counts.get("total_tokens"))
        record.output_tokens = None if record.input_tokens is None else 0
    elif record.input_tokens == 0 and not record.output_tokens and counts.get("cache_read_tokens", 0) == 0:
        # Every call uses tokens. Libraries write zeros when a response has no counts.
        record.input_tokens = record.output_tokens = None
    record.cache_read_tokens = counts.get("cache_read_tokens", 0)
    record.cache_write_tokens = counts.get("cache_write_tokens") or counts.get("cache_write_1h_tokens", 0)
    record.reasoning_tokens = counts.get("reasoning_tokens", 0)
    record.usage_details = {
        name: count for name, count in counts.items() if count and name in names.USAGE_DETAILS
    } or None
    record.include_separate_tokens(counts.get("total_tokens"))
    if record.input_tokens is not None and record.output_tokens is not None:
        # The kind of the remaining tokens, and so their price, is unknown.
        record.is_usage_incomplete = counts.get("total_tokens", 0) > record.input_tokens + record.output_tokens
    record.service_tier = _parse_service_tier(attributes)
    record.server_address = _parse_server_address(attributes)
    record.reported_cost = _parse_reported_cost(attributes)


def _parse_counts(attributes: Attributes) -> dict[str, int]:
    keys = sorted(filter(_identify_count_key, attributes), key=_rank_count_key)
    values = [(_identify_count_key(key), attributes[key]) for key in keys]
    for key in _USAGE_OBJECT_KEYS:
        if key in attributes:
            fields = dict(_flatten_object(_decode_object(attributes[key])))
            if key == _LANGFUSE_USAGE_KEY:
                _sum_langfuse_counts(fields)
            values += [(identify_count(name), value) for name, value in fields.items()]
    if _PROVIDER_METADATA_KEY in attributes:
        # The first level is the provider's name.
        paths = _flatten_object(_decode_object(attributes[_PROVIDER_METADATA_KEY]))
        values += [(identify_count(path.partition(".")[2]), value) for path, value in paths]
    counts: dict[str, int] = {}
    for name, value in values:
        if name and not counts.get(name) and (count := parse_count(value)) is not None:
            counts[name] = count
    return counts


@lru_cache(maxsize=4096)
def _identify_count_key(key: str) -> str | None:
    match = _search_count_prefix(key)
    return identify_count(key[match.end() :]) if match else None


def _rank_count_key(key: str) -> tuple[bool, bool, bool, str]:
    """Order the conventions' keys first, and last the details, which may be a provider's unadjusted counts."""
    return key not in _STANDARD_COUNT_KEYS, ".details." in key, not key.startswith("gen_ai."), key


def _sum_langfuse_counts(fields: dict[str, Any]) -> None:
    """Replace `input` and `output` in `fields` with totals: Langfuse defines them to exclude their sibling counts."""
    counts = {name: count for name, value in fields.items() if (count := parse_count(value)) is not None}
    if counts.get("total") != counts.get("input", 0) + counts.get("output", 0):
        for direction in counts.keys() & {"input", "output"}:
            fields[direction] = sum(count for name, count in counts.items() if direction in name and "." not in name)


def is_embedding_call(attributes: Attributes) -> bool:
    """Return whether the model span with `attributes` computes embeddings."""
    return any("embed" in parse_text(attributes.get(key)).lower() for key in _OPERATION_KEYS)


def _parse_service_tier(attributes: Attributes) -> str:
    # The tier that served the call precedes the requested one.
    for key in sorted(
        filter(_is_service_tier_key, attributes), key=lambda key: ("request" in key, "response" not in key)
    ):
        if tier := parse_text(attributes[key]):
            return tier
    for key in _METADATA_KEYS:
        # The substring test avoids decoding most values.
        if type(text := attributes.get(key)) is str and ("service_tier" in text or "serviceTier" in text):
            for path, value in _flatten_object(_decode_object(text)):
                if path.endswith(("service_tier", "serviceTier")) and (tier := parse_text(value)):
                    return tier
    return ""


def _parse_server_address(attributes: Attributes) -> str:
    address = parse_text(attributes.get(names.SERVER_ADDRESS))
    address = address or next((parse_text(attributes[key]) for key in sorted(filter(_is_address_key, attributes))), "")
    try:
        return (urlsplit(address).hostname or "") if "://" in address else address
    except ValueError:
        return ""


def _parse_reported_cost(attributes: Attributes) -> int | None:
    for key in _COST_KEYS:
        if key in attributes and (cost := parse_cost(attributes[key])) is not None:
            return cost
    for key in _NONZERO_COST_KEYS:
        if key in attributes and (cost := parse_cost(attributes[key])):
            return cost
    for key in _COST_OBJECT_KEYS:
        if key in attributes:
            fields = _decode_object(attributes[key])
            cost = parse_cost(fields.get("total", fields.get("total_cost", attributes[key])))
            if cost is None and key.startswith("langfuse."):
                cost = _sum_costs(list(fields.values()))
            if cost is not None:
                return cost
    if "llm.cost.prompt" in attributes:
        return _sum_costs([attributes["llm.cost.prompt"], attributes.get("llm.cost.completion")])
    return None


def _sum_costs(values: list[object]) -> int | None:
    costs = [cost for value in values if (cost := parse_cost(value)) is not None]
    return sum(costs) if values and len(costs) == len(values) else None


def _decode_object(value: object) -> Mapping[str, Any]:
    if type(value) is str:
        try:
            value = orjson.loads(value)
        except orjson.JSONDecodeError:
            return {}
    return value if isinstance(value, Mapping) else {}


def _flatten_object(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and value of each field in the first two levels of `fields`."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{inner_name}", inner_value) for inner_name, inner_value in value.items())
        else:
            yield name, value
