"""Writes a translation onto its span as `adktrace.*` attributes, and reads it back once the content is gone."""

from collections.abc import Mapping, Set
from dataclasses import fields
from functools import lru_cache
from typing import Any, get_args

import orjson

from adktrace.core.steps import Outcome
from adktrace.otlp.attribute_values import decode_attribute, encode_attribute
from adktrace.otlp.messages import ShallowSpan
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import MAX_TOKEN_COUNT, PICODOLLARS_PER_DOLLAR, parse_count, parse_seconds, parse_text
from adktrace.sidecar.translators.common import parse_json_object

_TEXT_KEYS_BY_FIELD = {
    "step": names.STEP,
    "outcome": names.OUTCOME,
    "turn_id": names.TURN_ID,
    "invocation_id": names.INVOCATION_ID,
    "session_id": names.TRANSLATED_SESSION_ID,
    "user_id": names.TRANSLATED_USER_ID,
    "agent": names.TRANSLATED_AGENT,
    "model": names.TRANSLATED_MODEL,
    "tool": names.TRANSLATED_TOOL,
}
_USAGE_KEYS = (names.TRANSLATED_INPUT_TOKENS, names.TRANSLATED_OUTPUT_TOKENS, names.COST)
ANNOTATION_KEYS = frozenset({names.TRANSLATION, names.COUNTED, *_TEXT_KEYS_BY_FIELD.values(), *_USAGE_KEYS})

_TRANSLATED_STEPS = ("invocation", "agent", "model", "tool")
_FIELD_TYPES = {field.name: field.type for field in fields(StepRecord)}
_MAX_INTEGER = 2**63 - 1

_encode_attribute = lru_cache(maxsize=1024, typed=True)(encode_attribute)


def serialize_attributes(attributes: Mapping[str, Any]) -> bytes:
    """Return the bytes that add `attributes` to a serialized span when they are appended to it."""
    return bytes(ShallowSpan(attributes=[_encode_attribute(*item) for item in attributes.items()]).SerializeToString())


def remove_annotations(raw: bytes, keys: Set[str] = ANNOTATION_KEYS) -> bytes:
    """Return the serialized span `raw` without the attributes in `keys`."""
    message = ShallowSpan.FromString(raw)
    message.attributes[:] = [item for item in message.attributes if decode_attribute(item)[0] not in keys]
    return bytes(message.SerializeToString())


def serialize_translation(record: StepRecord) -> str:
    """Return the value of the TRANSLATION attribute for `record`."""
    return orjson.dumps(record.to_stored_fields()).decode()


def parse_translation(value: object) -> StepRecord | None:
    """Parse a received TRANSLATION attribute. An invalid field is ignored, and an invalid record gives None."""
    stored_fields = parse_json_object(value)
    if stored_fields.get("step") not in _TRANSLATED_STEPS:
        return None
    received = StepRecord.from_stored_fields(stored_fields, "")
    values = {name: _validate_field(name, getattr(received, name)) for name in _FIELD_TYPES}
    record = StepRecord(**{name: value for name, value in values.items() if value is not None})
    outcomes = get_args(Outcome)
    return record if record.outcome in outcomes and record.turn_outcome in ("", *outcomes) else None


def build_summary_attributes(record: StepRecord) -> dict[str, Any]:
    """Return the attributes by which other tools find and sum the reconciled step `record`."""
    attributes = {key: value for field, key in _TEXT_KEYS_BY_FIELD.items() if (value := getattr(record, field))}
    if not record.counted:
        attributes[names.COUNTED] = False
    elif record.step == "model":
        cost_usd = None if record.cost is None else record.cost / PICODOLLARS_PER_DOLLAR
        usage = zip(_USAGE_KEYS, (record.input_tokens, record.output_tokens, cost_usd), strict=True)
        attributes |= {key: value for key, value in usage if value is not None}
    return attributes


def _validate_field(name: str, value: Any) -> Any:
    """Return `value` if it is valid for the StepRecord field `name`, and otherwise None."""
    field_type = _FIELD_TYPES[name]
    if field_type is bool:
        return value if type(value) is bool else None
    if field_type in (int, int | None):
        return parse_count(value, MAX_TOKEN_COUNT if name.endswith("_tokens") else _MAX_INTEGER)
    if field_type in (float, float | None):
        return parse_seconds(value)
    if name == "usage_details":
        counts = parse_json_object(value)
        return {key: count for key in names.USAGE_DETAILS if (count := parse_count(counts.get(key)))} or None
    return parse_text(value) or None
