"""Copies the attributes that `--label KEY=ATTRIBUTE` names to `adktrace.label.KEY`."""

from collections.abc import Iterable, Mapping
from typing import Any

from adktrace.redaction.sanitize import sanitize_label
from adktrace.semconv.attributes import LABEL_PREFIX
from adktrace.semconv.values import format_label_value


def map_labels(attributes: Mapping[str, Any], label_attributes: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the label attributes to add to `attributes`, given pairs of a label key and an attribute name.

    An existing label is retained. Of several attributes for one key, the first that is present applies.
    """
    labels: dict[str, str] = {}
    for key, name in label_attributes:
        if LABEL_PREFIX + key not in attributes and (value := format_label_value(attributes.get(name))):
            labels.setdefault(LABEL_PREFIX + key, sanitize_label(key, sanitize_label(name, value)))
    return labels
