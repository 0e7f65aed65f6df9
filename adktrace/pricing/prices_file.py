"""The user's prices file: its parser, and the cost of a call at its rates."""

import codecs
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any
lazy import tomllib

from adktrace.core.text import strip_quotes
from adktrace.pricing.providers import (
    find_listed_model,
    find_provider_by_name,
    find_serving_provider,
    remove_model_prefix,
)
from adktrace.semconv.step_record import StepRecord

PRICES_VARIABLE = "ADKTRACE_PRICES"
MAX_FILE_BYTES = 2**20
MAX_RATE = 10**6

# Each optional rate, and the rate that is its default.
_DEFAULT_RATES = {
    "cache_read": "input",
    "cache_write": "input",
    "cache_write_1h": "cache_write",
    "reasoning": "output",
    "input_audio": "input",
    "output_audio": "output",
    "input_image": "input",
    "output_image": "output",
}
_RATE_NAMES = ("input", "output", *_DEFAULT_RATES)

Rates = Mapping[str, float]
"""US dollars per million tokens, by token kind."""


class PricesFile:
    """The entries of a prices file, as `rates_by_pattern`."""

    def __init__(self, rates_by_pattern: Mapping[str, Rates]) -> None:
        entries = [(pattern.strip().lower(), rates) for pattern, rates in rates_by_pattern.items()]
        # An exact name precedes a glob, and a longer pattern precedes a shorter one.
        entries.sort(key=lambda entry: ("*" in entry[0] or "?" in entry[0], -len(entry[0])))
        # Brackets are literal, as in "claude-sonnet-4-5[1m]".
        self._entries = [(pattern.replace("[", "[[]"), rates) for pattern, rates in entries]
        self._find_cached_rates = lru_cache(maxsize=4096)(self._find_rates)

    def find_rates(self, record: StepRecord) -> Rates | None:
        """Return the rates of the most specific entry that matches the call `record`, or None."""
        return self._find_cached_rates(record.provider, record.server_address, record.model, record.response_model)

    def _find_rates(self, provider_name: str, address: str, model: str, response_model: str) -> Rates | None:
        names = {name.lower() for name in (model, response_model) if name}
        names |= set(map(remove_model_prefix, names))
        named_provider = find_provider_by_name(provider_name)
        server = find_serving_provider(provider_name, address, model) or named_provider
        provider_names = [server.id] if server else []
        if server is None and (listed_model := find_listed_model(provider_name, address, model, response_model)):
            provider_names.append(listed_model[0].id)
        if server is named_provider or named_provider is None:
            provider_names.append(provider_name.lower())
        qualified_names = names | {f"{provider}:{name}" for provider in provider_names for name in names}
        for pattern, rates in self._entries:
            if any(fnmatchcase(name, pattern) for name in (qualified_names if ":" in pattern else names)):
                return rates
        return None


def calculate_file_cost(record: StepRecord, rates: Rates) -> int | None:
    """Return the cost of `record` at `rates` in picodollars, or None if a rate is missing or the counts conflict."""
    plain_input, cache_read, cache_write, plain_output, reasoning = record.split_tokens()
    get = (record.usage_details or {}).get
    counts = {
        "input": plain_input,
        "output": plain_output,
        "cache_read": cache_read,
        "cache_write": cache_write,
        "reasoning": reasoning,
    }
    detail_counts = {
        "cache_write_1h": get("cache_write_1h_tokens", 0),
        "input_audio": get("input_audio_tokens", 0) - get("cache_audio_read_tokens", 0),
        "input_image": get("input_image_tokens", 0) - get("cache_image_read_tokens", 0),
        "output_audio": get("output_audio_tokens", 0),
        "output_image": get("output_image_tokens", 0),
    }
    for kind, count in detail_counts.items():
        if rates.get(kind) != rates.get(_DEFAULT_RATES[kind]):
            counts[kind] = count
            counts[_DEFAULT_RATES[kind]] -= count
    if any(count < 0 or (count and kind not in rates) for kind, count in counts.items()):
        return None
    return sum(round(count * rates[kind] * 10**6) for kind, count in counts.items() if count)


def read_prices_from_environment() -> PricesFile | None:
    """Read the file that ADKTRACE_PRICES names, or return None if it is unset. Raise ValueError if it is invalid."""
    path = strip_quotes(os.environ.get(PRICES_VARIABLE, ""))
    try:
        return read_prices_file(path) if path else None
    except ValueError as error:
        raise ValueError(f"Cannot use {PRICES_VARIABLE} {path!r}. {error}") from None


def read_prices_file(path: str) -> PricesFile:
    """Read the prices file at `path`, or raise ValueError with one line that names the key and the cause."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"The file is not readable: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"The file is larger than {MAX_FILE_BYTES:,} bytes.")
    return _parse_prices(data)


@lru_cache(maxsize=4)  # An application may create a Runner for each request.
def _parse_prices(data: bytes) -> PricesFile:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        key = text.split("\n")[error.lineno - 1].partition("=")[0].strip()[:100]
        raise ValueError(f"Line {error.lineno}, at {key!r}, is not valid TOML: {error.msg}.") from None
    models = document.pop("models", {})
    if document or not isinstance(models, dict):
        key = _format_key(next(iter(document), "models"))
        raise ValueError(f'{key} is not a table of prices. Start each entry with [models."NAME"].')
    return PricesFile({name: _parse_rates(f"models.{_format_key(name)}", entry) for name, entry in models.items()})


def _parse_rates(key: str, entry: Any) -> Rates:
    if not isinstance(entry, dict):
        raise ValueError(f"{key} must be a table with input and output, got {type(entry).__name__}.")
    rates = {}
    for name, value in entry.items():
        rate_key = f"{key}.{_format_key(name)}"
        if name not in _RATE_NAMES:
            hint = (
                "Quote a model name that contains a dot" if isinstance(value, dict) else f"Use {', '.join(_RATE_NAMES)}"
            )
            raise ValueError(f"{rate_key} is not a known rate. {hint}.")
        rates[name] = _parse_rate(rate_key, value)
    if "input" not in rates:
        raise ValueError(f"{key}.input is missing.")
    for name, default_name in _DEFAULT_RATES.items():
        if default_name in rates:
            rates.setdefault(name, rates[default_name])
    return rates


def _parse_rate(key: str, value: Any) -> float:
    with suppress(ValueError, OverflowError):
        if type(value) in (int, float, str) and 0 <= float(value) <= MAX_RATE:
            return float(value)
    raise ValueError(
        f"{key} must be a number from 0 to {MAX_RATE:,} (US dollars per million tokens), got {value!r:.50}."
    )


def _format_key(key: str) -> str:
    return key if re.fullmatch(r"\w+", key) else json.dumps(key)
