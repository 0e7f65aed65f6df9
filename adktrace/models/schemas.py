"""Adaptation of JSON schemas for providers."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from adktrace.core.text import replace_surrogates_in_json

_DEFINITION_PREFIX = "#/$defs/"


def to_schema(source_schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return a mutable copy of `source_schema` with explicit `additionalProperties` and an inlined root reference."""
    schema: dict[str, Any] = replace_surrogates_in_json(dict(source_schema))
    for node in list(_iterate_subschemas(schema)):
        if node is not schema and node.get("type") == "object" and "properties" not in node:
            # By default the library forbids additional properties, so the object would always be empty.
            node.setdefault("additionalProperties", True)
    if root := schema.get("$defs", {}).get(schema.get("$ref", "").removeprefix(_DEFINITION_PREFIX)):
        # pydantic writes a recursive model as a reference, but providers require an object at the root.
        del schema["$ref"]
        return {**replace_surrogates_in_json(root), **schema}
    return schema


def has_additional_properties(schema: dict[str, Any]) -> bool:
    """Return whether any object in `schema` allows additional properties."""
    return any(node.get("additionalProperties") for node in _iterate_subschemas(schema))


def is_recursive(schema: dict[str, Any]) -> bool:
    """Return whether the references in `schema` form a cycle."""
    definitions = {"#": schema} | {_DEFINITION_PREFIX + name: node for name, node in schema.get("$defs", {}).items()}
    references = {
        name: [node["$ref"] for node in _iterate_subschemas(definition) if isinstance(node.get("$ref"), str)]
        for name, definition in definitions.items()
    }
    try:
        TopologicalSorter(references).prepare()
    except CycleError:
        return True
    return False


def _iterate_subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield `schema` and every nested schema, excluding literal values such as defaults."""
    if isinstance(schema, list):
        for item in schema:
            yield from _iterate_subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword in ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties"):
            yield from _iterate_subschemas(schema.get(keyword))
        for keyword in ("properties", "$defs", "definitions"):
            yield from _iterate_subschemas(list((schema.get(keyword) or {}).values()))
