"""Decides the cost of a model call. The runtime, MetricsMonitor and the sidecar all use this module."""

import re

from adktrace.pricing.list_prices import calculate_list_cost
from adktrace.pricing.prices_file import PricesFile, calculate_file_cost
from adktrace.semconv.step_record import StepRecord

# Errors that occur after the request was sent, so that the provider may have completed and billed it.
_INTERRUPTION = re.compile(
    r"(?<!connect)(?<!pool)time[d_ ]*out|deadline|^(408|504)$|ReadError|RemoteProtocol|IncompleteRead|ECONNRESET",
    re.IGNORECASE,
)


def is_interruption(error: str) -> bool:
    """Return whether the error type or message `error` describes a timeout or a lost response."""
    return _INTERRUPTION.search(error) is not None


def calculate_cost(record: StepRecord, start_ns: int, prices: PricesFile | None = None) -> int | None:
    """Return the cost in picodollars of the model call `record` that started at `start_ns`, or None if it is unknown.

    The cost comes from the first of `prices`, `record.reported_cost` and the provider's list price.
    """
    if record.outcome == "skipped":
        return 0
    if record.is_usage_incomplete or (
        record.outcome == "error" and not record.output_tokens and is_interruption(record.error_type)
    ):
        return record.reported_cost
    if record.input_tokens is None or record.output_tokens is None:
        if record.reported_cost is not None:
            return record.reported_cost
        # A rejected call is free. A cancelled call, or one that started to respond, may be billed without counts.
        has_output = record.input_tokens or record.output_tokens or record.time_to_first_chunk is not None
        return 0 if record.outcome in ("error", "denied") and not (has_output or record.never_reports_tokens) else None
    rates = None if prices is None else prices.find_rates(record)
    if rates is not None and (cost := calculate_file_cost(record, rates)) is not None:
        return cost
    return calculate_list_cost(record, start_ns) if record.reported_cost is None else record.reported_cost
