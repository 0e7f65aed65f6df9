"""The stored format of values: UTF-8 JSON, without the dataclass fields that have their default value.

The standard library's JSON codec is used because it preserves NUL, lone surrogates and integers beyond 64 bits.
The field names of every dataclass that is encoded here are part of the stored format.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from hashlib import blake2b
from typing import Any

from adktrace.core.content import Blob, Content, FunctionCall, FunctionResponse, Part
from adktrace.core.events import Event
from adktrace.core.immutable import FrozenDict, freeze
from adktrace.core.model import Usage
from adktrace.core.permissions import FileAccess, PermissionRequest, ToolAccess, WebAccess
from adktrace.services.types import SessionKey, TaskRecord

_ACCESS_TYPE_BY_FIELD = {"path": FileAccess, "url": WebAccess, "name": ToolAccess}


@cache
def _get_field_defaults(dataclass_type: type) -> list[tuple[str, Any]]:
    return [(field.name, field.default) for field in fields(dataclass_type)]


def get_non_default_fields(value: Any, dataclass_type: type) -> dict[str, Any]:
    """Return the fields of `dataclass_type` that do not have their default in `value`."""
    defaults = _get_field_defaults(dataclass_type)
    return {name: item for name, default in defaults if (item := getattr(value, name)) != default}


def _to_json_value(value: Any) -> Any:
    if isinstance(value, bytes):
        return b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value):
        return get_non_default_fields(value, type(value))
    raise TypeError(f"A stored value must be JSON-serializable, got {type(value).__name__}.")


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_to_json_value)


def encode_json(value: Any) -> bytes:
    """Serialize `value`, which may contain dataclasses and bytes."""
    return _ENCODER.encode(value).encode(errors="surrogatepass")


def decode_json(body: bytes) -> Any:
    """Parse `body` into plain JSON values."""
    return json.loads(body.decode(errors="surrogatepass"))


def hash_key(*parts: str) -> str:
    """Return a 40-character hex digest of `parts`, which any database can index regardless of their content."""
    return blake2b(encode_json(parts), digest_size=20).hexdigest()


def build_part(values: dict[str, Any]) -> Part:
    """Build a Part from its decoded JSON object. `values` is modified."""
    if blob := values.get("inline_data"):
        values["inline_data"] = Blob(**blob | {"data": b64decode(blob["data"])})
    if call := values.get("function_call"):
        values["function_call"] = FunctionCall(**call)
    if response := values.get("function_response"):
        values["function_response"] = FunctionResponse(**response)
    return Part(**values)


def decode_event(body: bytes) -> Event:
    """Deserialize the Event in `body`."""
    values = decode_json(body)
    if (content := values.get("content")) is not None:
        values["content"] = Content(**content | {"parts": tuple(map(build_part, content.get("parts", ())))})
    if (delta := values.get("state_delta")) is not None:
        values["state_delta"] = FrozenDict({key: freeze(value, key) for key, value in delta.items()})
    if (usage := values.get("usage")) is not None:
        values["usage"] = Usage(**usage)
    for name in ("state_removed", "reported_tasks"):
        if name in values:
            values[name] = tuple(values[name])
    return Event(**values)


def decode_task(body: bytes) -> TaskRecord:
    """Deserialize the TaskRecord in `body`."""
    values = decode_json(body)
    parent = SessionKey(*values.pop("parent"))
    return TaskRecord(parent=parent, **{name: freeze(value) for name, value in values.items()})


def decode_request(body: bytes) -> PermissionRequest:
    """Deserialize the PermissionRequest in `body`."""
    return build_request(decode_json(body))


def build_request(values: dict[str, Any]) -> PermissionRequest:
    """Build a PermissionRequest from its decoded JSON object. `values` is modified."""
    access = values.pop("access")
    access_type = next(access_type for field, access_type in _ACCESS_TYPE_BY_FIELD.items() if field in access)
    return PermissionRequest(access=access_type(**access), **values)
