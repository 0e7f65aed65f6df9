"""Parses the values of `--label` and `--metric-label`."""

from adktrace.core.labels import LABEL_KEY_PATTERN
from adktrace.metrics.definitions import to_prometheus_name


def parse_label_attribute(text: str) -> tuple[str, str]:
    """Return the label key and the attribute name of `text`, which has the form KEY=ATTRIBUTE."""
    key, _, attribute = (part.strip() for part in text.partition("="))
    if not attribute:
        raise ValueError("Expected KEY=ATTRIBUTE, such as tenant=app.tenant.id.")
    return _validate_key(key), attribute


def parse_metric_label(text: str) -> str:
    """Return the label key `text`, which must be usable as the name of a Prometheus label."""
    if not to_prometheus_name(_validate_key(text)).strip("_"):
        raise ValueError("A Prometheus label name needs an ASCII letter or digit.")
    return text


def _validate_key(key: str) -> str:
    if not LABEL_KEY_PATTERN.fullmatch(key):
        raise ValueError("A label key must be 1 to 64 letters, digits, '_', '.' or '-'.")
    return key
