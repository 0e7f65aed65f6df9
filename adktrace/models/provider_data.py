"""Provider-specific fields of a part, such as a thinking signature, stored as JSON and sent back unchanged."""

from typing import Any

from pydantic_ai import messages as ai
from pydantic_core import to_jsonable_python

from adktrace.core.content import Part
from adktrace.core.immutable import thaw
from adktrace.models.providers import Endpoint

VERSION = 1
_FIELDS = ("id", "signature", "provider_details")


def extract_provider_data(part: ai.ModelResponsePart, endpoint: Endpoint) -> dict[str, Any] | None:
    """Return the provider-specific fields of `part` as JSON tagged with `endpoint.origin`, or None."""
    fields = {name: value for name in _FIELDS if (value := getattr(part, name, None))}
    if not fields:
        return None
    return {"version": VERSION, "origin": endpoint.origin, **to_jsonable_python(fields, inf_nan_mode="null")}


def restore_provider_fields(part: Part, endpoint: Endpoint, system: str) -> dict[str, Any]:
    """Return the pydantic-ai fields stored in `part`, or {} if they did not originate from `endpoint`."""
    data = part.provider_data
    if not data or data.get("version") != VERSION or data.get("origin") != endpoint.origin:
        return {}
    return {"provider_name": system, **{name: thaw(data[name]) for name in _FIELDS if name in data}}
