"""Builds OTLP/JSON documents from plain Python values."""

from collections.abc import Mapping
from typing import Any

type JsonObject = dict[str, Any]


def build_request(resource_attributes: Mapping[str, Any] | None, scope: JsonObject, span: JsonObject) -> JsonObject:
    """Return a request that contains only `span`."""
    resource = {"attributes": build_attributes(resource_attributes)}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": scope, "spans": [span]}]}]}


def build_attributes(values: Mapping[str, Any] | None) -> list[JsonObject]:
    """Return a KeyValue for each item of `values`."""
    return [{"key": key, "value": _build_value(value)} for key, value in (values or {}).items()]


def build_status(code: str, message: str | None) -> JsonObject:
    """Return the status with the name `code`. Raise ValueError if it is unknown, which could hide a failure."""
    if code.upper() not in ("UNSET", "OK", "ERROR"):
        raise ValueError(f"the status code {code!r} is not UNSET, OK or ERROR")
    return {"code": f"STATUS_CODE_{code.upper()}", "message": message}


def convert_to_nanoseconds(microseconds: float | str) -> int:
    """Return `microseconds` in nanoseconds. A float cannot hold the product for a timestamp, so it is split first."""
    whole, fraction = divmod(float(microseconds), 1)
    return int(whole) * 1000 + round(fraction * 1000)


def _build_value(value: Any) -> JsonObject:
    match value:
        case str():
            return {"stringValue": value}
        case bool():
            return {"boolValue": value}
        case int() if value.bit_length() < 64:
            return {"intValue": value}
        case int():
            return {"stringValue": str(value)}
        case float():
            return {"doubleValue": value}
        case list():
            return {"arrayValue": {"values": list(map(_build_value, value))}}
        case dict():
            return {"kvlistValue": {"values": build_attributes(value)}}
    return {}
