"""Prices a model call of the runtime, with the rules that the sidecar applies to its span."""

from adktrace.core.model import Model, ModelResponse, Usage
from adktrace.pricing.cost import calculate_cost
from adktrace.pricing.prices_file import PricesFile
from adktrace.semconv.step_record import StepRecord, get_usage_details
from adktrace.semconv.values import parse_cost, parse_count, parse_text


def get_server_address(model: Model) -> tuple[str, int] | None:
    """Return the optional `server_address` attribute of `model`, if it is a host and a port."""
    match getattr(model, "server_address", None):
        case (str(host), int(port)):
            return host, port
    return None


def calculate_call_cost(
    model: Model,
    response: ModelResponse | None,
    usage: Usage | None,
    error: BaseException | None,
    start_ns: int,
    prices: PricesFile | None,
) -> int | None:
    """Return the picodollars of a call to `model` that ended with `response` or `error`, or None if unknown."""
    record = StepRecord("model")
    record.provider, record.model = parse_text(model.provider), parse_text(model.name)
    if server_address := get_server_address(model):
        record.server_address = server_address[0]
    if response is not None:
        record.response_model, record.service_tier = parse_text(response.model), parse_text(response.service_tier)
        if response.cost_usd is not None:
            record.reported_cost = parse_cost(response.cost_usd)
    if error is not None:
        record.outcome = "error" if isinstance(error, Exception) else "cancelled"
        record.error_type = type(error).__name__
    if usage is not None:
        record.input_tokens, record.output_tokens = parse_count(usage.input_tokens), parse_count(usage.output_tokens)
        record.usage_details = get_usage_details(usage)
        if usage.cache_read_tokens or usage.cache_write_tokens or usage.reasoning_tokens:
            record.cache_read_tokens = parse_count(usage.cache_read_tokens) or 0
            record.cache_write_tokens = parse_count(usage.cache_write_tokens) or 0
            record.reasoning_tokens = parse_count(usage.reasoning_tokens) or 0
            record.include_separate_tokens()
    return calculate_cost(record, start_ns, prices)
