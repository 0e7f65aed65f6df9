"""Reads a turn's labels from its spans and their resources."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from adktrace.core.labels import LABEL_KEY_PATTERN
from adktrace.otlp.requests import decode_resource
from adktrace.otlp.span import Span
from adktrace.semconv.attributes import LABEL_PREFIX
from adktrace.semconv.values import format_label_value

MAX_TURN_LABELS = 32

# Of two attributes for one key, the later takes precedence.
_KEYS_BY_RESOURCE_ATTRIBUTE = {
    "service.version": "version",
    "deployment.environment": "environment",
    "deployment.environment.name": "environment",
}
_is_valid_key = lru_cache(maxsize=1024)(LABEL_KEY_PATTERN.fullmatch)


def parse_labels(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Return the labels among `attributes`. A label with an invalid key or an empty value is omitted."""
    return {
        key: text
        for name, value in attributes.items()
        if name.startswith(LABEL_PREFIX)
        if _is_valid_key(key := name.removeprefix(LABEL_PREFIX)) and (text := format_label_value(value))
    }


def get_step_labels(span: Span) -> dict[str, str]:
    """Return the labels of the step `span`, which override those of its resource."""
    return _parse_resource_labels(span.resource) | parse_labels(span.attributes)


def collect_labels(spans: Iterable[Span], steps: Iterable[Span]) -> dict[str, str]:
    """Return, for each key, the first value in `spans`, or else in the resources of `steps`.

    A span that is not a step may come from another service, whose version is not the agent's.
    """
    candidates = [parse_labels(span.attributes) for span in spans]
    candidates += map(_parse_resource_labels, dict.fromkeys(span.resource for span in steps))
    return {key: value for labels in reversed(candidates) for key, value in labels.items()}


def limit_labels(labels: dict[str, str]) -> dict[str, str]:
    """Return the first MAX_TURN_LABELS of `labels` in alphabetical order, which does not depend on arrival order."""
    return labels if len(labels) <= MAX_TURN_LABELS else dict(sorted(labels.items())[:MAX_TURN_LABELS])


@lru_cache(maxsize=64)
def _parse_resource_labels(resource: bytes) -> dict[str, str]:
    attributes = decode_resource(resource)
    built_in = {
        key: text
        for name, key in _KEYS_BY_RESOURCE_ATTRIBUTE.items()
        if (text := format_label_value(attributes.get(name)))
    }
    return built_in | parse_labels(attributes)
