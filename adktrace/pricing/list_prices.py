"""List prices of model calls, from the table in the genai-prices package."""

from bisect import bisect_left
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

lazy from genai_prices import Usage
lazy from genai_prices.types import ModelPrice, TieredPrices

from adktrace.pricing.providers import find_listed_model
from adktrace.semconv.attributes import USAGE_DETAILS
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import PICODOLLARS_PER_DOLLAR

_MINUTE_NS = 60 * 10**9
_STANDARD_TIERS = ("", "auto", "default", "standard", "standard_only", "on_demand", "unspecified")
# The table selects a tier under any of these keys, such as {"processing": "batch"} and {"speed": "fast"}.
_TIER_CONTEXT_KEYS = ("service_tier", "processing", "speed")


class _Rates(NamedTuple):
    """Prices in picodollars: per call, and per token of each kind in `StepRecord.split_tokens`."""

    call: int
    input: int
    cache_read: int
    cache_write: int
    output: int
    reasoning: int


# NamedTuple evaluates its annotations. The alias keeps that from importing the library.
type _Price = ModelPrice


class _PriceList(NamedTuple):
    price: _Price
    thresholds: list[int]
    """The input token counts above which the next rates apply to the entire call."""
    rates: list[_Rates]


# Keyed by the repr of a price, so the size of the table bounds it.
_price_lists: dict[str, _PriceList | None] = {}


def calculate_list_cost(record: StepRecord, time_ns: int) -> int | None:
    """Return the list price in picodollars of the call `record` at `time_ns`, or None if it has none."""
    prices = _get_price_list(
        record.provider,
        record.server_address,
        record.model,
        record.response_model,
        record.service_tier,
        time_ns // _MINUTE_NS,
    )
    if prices is None:
        return None
    plain_input, cache_read, cache_write, plain_output, reasoning = record.split_tokens()
    input_tokens = plain_input + cache_read + cache_write
    if record.usage_details:
        try:
            return _compute_cost(
                prices.price,
                input_tokens=input_tokens,
                output_tokens=plain_output + reasoning,
                cache_read_tokens=cache_read,
                cache_write_tokens=cache_write,
                output_reasoning_tokens=reasoning,
                **dict.fromkeys(USAGE_DETAILS, 0) | record.usage_details,
            )
        except ValueError:  # The counts contradict each other.
            return None
    rates = prices.rates[bisect_left(prices.thresholds, input_tokens)]
    return (
        rates.call
        + plain_input * rates.input
        + cache_read * rates.cache_read
        + cache_write * rates.cache_write
        + plain_output * rates.output
        + reasoning * rates.reasoning
    )


@lru_cache(maxsize=4096)
def _get_price_list(
    provider_name: str, address: str, model: str, response_model: str, tier: str, minute: int
) -> _PriceList | None:
    match = find_listed_model(provider_name, address, model, response_model)
    if match is None:
        return None
    provider, model_info = match
    timestamp, tier = datetime.fromtimestamp(minute * 60, UTC), tier.lower()
    context = dict.fromkeys(_TIER_CONTEXT_KEYS, tier)
    # A reseller's entry may be the vendor's, whose tiers do not apply.
    has_tier_price = any(entry is model_info for entry in provider.models) and any(
        variant.when.items() <= context.items() and (not variant.constraint or variant.constraint.active(timestamp))
        for variant in model_info.price_variants or ()
    )
    if not has_tier_price and tier not in _STANDARD_TIERS:
        return None
    price = model_info.get_prices(timestamp, context if has_tier_price else None)
    if (key := repr(price)) not in _price_lists:
        _price_lists[key] = _build_price_list(price)
    return _price_lists[key]


def _build_price_list(price: ModelPrice) -> _PriceList | None:
    entries = [entry for entry in vars(price).values() if entry is not None]
    thresholds = sorted({tier.start for entry in entries if isinstance(entry, TieredPrices) for tier in entry.tiers})
    rates = [_compute_rates(price, start + 1) for start in (0, *thresholds)]
    # A model priced in a unit that spans do not report, such as seconds of audio, is unpriced and not free.
    return None if any(entries) and not any(rates[0]) else _PriceList(price, thresholds, rates)


def _compute_rates(price: ModelPrice, input_size: int) -> _Rates:
    """Compute the marginal price of each token kind at `input_size`. Calling the library for every span is too slow."""

    def compute_cost(input_tokens: int = input_size, output_tokens: int = 0, **kinds: int) -> int:
        return _compute_cost(price, input_tokens=input_tokens, output_tokens=output_tokens, **kinds)

    base_cost = compute_cost()
    return _Rates(
        call=compute_cost(0),
        input=compute_cost(input_size + 1) - base_cost,
        cache_read=compute_cost(input_size + 1, cache_read_tokens=1) - base_cost,
        cache_write=compute_cost(input_size + 1, cache_write_tokens=1) - base_cost,
        output=compute_cost(output_tokens=1) - base_cost,
        reasoning=compute_cost(output_tokens=1, output_reasoning_tokens=1) - base_cost,
    )


def _compute_cost(price: ModelPrice, **counts: int) -> int:
    return round(price.calc_price(Usage(**counts))["total_price"] * PICODOLLARS_PER_DOLLAR)
