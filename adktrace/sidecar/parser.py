"""Parses trace requests into spans and step records, and redacts third-party spans."""

import glob
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace

import orjson

from adktrace.otlp.attribute_values import encode_attribute
from adktrace.otlp.errors import TooLargeError
from adktrace.otlp.messages import ShallowResource
from adktrace.otlp.requests import Source, decode_resource, read_span, split_request
from adktrace.otlp.span import Span
from adktrace.pricing.cost import calculate_cost, is_interruption
from adktrace.pricing.prices_file import PricesFile
from adktrace.pricing.providers import remove_provider_prefix
from adktrace.redaction.sanitize import sanitize_id, sanitize_name
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import StepRecord, parse_step_record
from adktrace.semconv.values import PICODOLLARS_PER_DOLLAR, parse_text
from adktrace.sidecar import translators
from adktrace.sidecar.label_mapping import map_labels
from adktrace.sidecar.scrubber import SpanScrubber
from adktrace.sidecar.tool_digests import ToolDigester
from adktrace.sidecar.translators.annotations import (
    ANNOTATION_KEYS,
    parse_translation,
    remove_annotations,
    serialize_attributes,
    serialize_translation,
)
from adktrace.sidecar.translators.common import get_session_and_user

logger = logging.getLogger(__name__)

MAX_REQUEST_SPANS = 500_000
PRICED_PREFIX = b"\xfa\x7f\x06priced"
"""A field that OTLP does not define. The parser's prices do not apply to a request that starts with it."""

_INVALID_TRACE_ID = bytes(16)
_INVALID_SPAN_ID = bytes(8)
_TEXT_FIELDS = [
    field.name for field in fields(StepRecord) if field.type is str and field.name not in ("turn_id", "error_message")
]


@dataclass(slots=True)
class ParsedSpan:
    """A span in serialized and parsed form, with its source and step record."""

    source: Source
    raw: bytes
    span: Span
    record: StepRecord | None
    """None if the span does not describe an agent step."""
    is_first_party: bool
    """Whether an adktrace runtime created the span."""


def parse_first_party_record(span: Span, prices: PricesFile | None = None) -> StepRecord | None:
    """Return the step record of `span`, or None if no adktrace runtime created it."""
    record = (
        parse_step_record(span.attributes)
        if names.STEP in span.attributes and names.TRANSLATION not in span.attributes
        else None
    )
    if record is not None:
        if names.SERVICE_OVERRIDE in span.attributes:
            # Both copies of a span must count under one service, whichever arrives first.
            span.service = parse_text(span.attributes[names.SERVICE_OVERRIDE]) or span.service
        if record.step == "model":
            record.cost = calculate_cost(record, span.start_ns, prices)
            record.model = remove_provider_prefix(record.model)
        elif record.step == "task" and not record.task_kind:
            record.task_kind = parse_text(span.name.partition(" ")[2])
    return record


def parse_stored_span(source: Source, raw: bytes, span: Span) -> ParsedSpan:
    """Return the parsed form of `span`, which a RequestParser has produced, with the serialized form `raw`."""
    if type(translation := span.attributes.get(names.TRANSLATION)) is str:
        record = StepRecord.from_stored_fields(orjson.loads(translation), span.trace_id.hex())
        return ParsedSpan(source, raw, span, record, False)
    first_party_record = parse_first_party_record(span)
    return ParsedSpan(source, raw, span, first_party_record, first_party_record is not None)


class RequestParser:
    """Parses and redacts trace requests.

    `SpanScrubber` describes `keep_content` and `keep_attributes`, and `map_labels` describes `label_attributes`.
    """

    def __init__(
        self,
        keep_content: bool,
        prices: PricesFile | None = None,
        keep_attributes: Iterable[str] = (),
        label_attributes: Sequence[tuple[str, str]] = (),
    ) -> None:
        self._prices = prices
        self._tool_digester = ToolDigester()
        self._label_attributes = label_attributes
        label_patterns = [glob.escape(attribute) for _, attribute in label_attributes]
        self._scrubber = SpanScrubber(keep_content, [*keep_attributes, *label_patterns])

    def parse_request(self, body: bytes) -> Iterator[ParsedSpan | None]:
        """Yield each span in the request `body`, or None for a span without valid ids. Raise BadRequestError."""
        prices = None if body.startswith(PRICED_PREFIX) else self._prices
        groups = list(split_request(body))
        # Even within the size limit, a request with many small spans could block all other clients for minutes.
        if sum(len(raw_spans) for _, raw_spans in groups) > MAX_REQUEST_SPANS:
            raise TooLargeError(f"{MAX_REQUEST_SPANS:,} spans")
        for source, raw_spans in groups:
            if source.scope_name != names.SCOPE:
                self._scrubber.record_failed_tools(raw_spans)
        for source, raw_spans in groups:
            source = self._add_resource_labels(self._scrubber.scrub_source(source))
            # TracingMonitor masks its spans, and includes content only if it is configured to.
            is_sanitized = source.scope_name == names.SCOPE
            for raw in raw_spans:
                span, raw = read_span(source, raw)
                trace_id, span_id = span.trace_id, span.span_id
                if (
                    len(trace_id) != 16
                    or len(span_id) != 8
                    or trace_id == _INVALID_TRACE_ID
                    or span_id == _INVALID_SPAN_ID
                ):
                    yield None
                    continue
                record = parse_first_party_record(span, prices)
                if record is not None and record.cost is not None and record.cost != record.reported_cost:
                    # Reading a stored span uses no prices file, so the span must state the cost that was counted.
                    cost_attribute = serialize_attributes({names.COST: record.cost / PICODOLLARS_PER_DOLLAR})
                    span, raw = read_span(source, remove_annotations(raw, {names.COST}) + cost_attribute)
                if is_sanitized and record is not None:
                    yield ParsedSpan(source, raw, span, record, True)
                elif (
                    is_sanitized and names.SCORE_TURN_ID in span.attributes and names.TRANSLATION not in span.attributes
                ):
                    yield ParsedSpan(source, raw, span, None, False)
                else:
                    yield self._parse_unsanitized_span(source, raw, span, record, prices)

    def _add_resource_labels(self, source: Source) -> Source:
        if not self._label_attributes:
            return source
        labels = map_labels(decode_resource(source.resource), self._label_attributes)
        addition = ShallowResource(attributes=[encode_attribute(*label) for label in labels.items()])
        return source._replace(resource=source.resource + addition.SerializeToString())

    def _parse_unsanitized_span(
        self, source: Source, raw: bytes, span: Span, record: StepRecord | None, prices: PricesFile | None
    ) -> ParsedSpan:
        is_first_party = record is not None
        annotations: dict[str, str] = {}
        if not is_first_party:
            record, annotations = self._translate_span(span, prices)
            if not ANNOTATION_KEYS.isdisjoint(span.attributes):
                raw = remove_annotations(raw)
        annotations |= map_labels(span.attributes, self._label_attributes)
        span, raw = read_span(source, self._scrubber.scrub_span(raw) + serialize_attributes(annotations))
        return ParsedSpan(source, raw, span, record, is_first_party)

    def _translate_span(self, span: Span, prices: PricesFile | None) -> tuple[StepRecord | None, dict[str, str]]:
        """Return the record of the third-party `span`, and the attributes that preserve it in the scrubbed span."""
        try:
            # An agent or tool may take its name from the span's.
            span.name = self._scrubber.remove_content_from_name(span)
            record = parse_translation(span.attributes.get(names.TRANSLATION)) or translators.translate_span(span)
            if record is None:
                keys = (names.TRANSLATED_SESSION_ID, names.TRANSLATED_USER_ID)
                ids = zip(keys, get_session_and_user(span.attributes), strict=True)
                return None, {key: sanitize_id(id) for key, id in ids if id}
            record.turn_id = span.trace_id.hex()
            if record.step == "model":
                if record.outcome == "error" and not record.output_tokens:
                    messages = (span.status_message, span.exception.get("exception.message"), record.error_message)
                    record.is_usage_incomplete |= any(map(is_interruption, map(parse_text, messages)))
                # The cost that another sidecar calculated has the precedence of a reported cost.
                priced = record if record.cost is None else replace(record, reported_cost=record.cost)
                record.cost = calculate_cost(priced, span.start_ns, prices)
            elif record.step == "tool" and not record.arguments_digest:
                self._tool_digester.add_digests(span, record)
            self._scrub_record(record, span)
            return record, {names.TRANSLATION: serialize_translation(record)}
        except Exception:
            logger.exception("A span of scope %r could not be translated. It is stored without metrics.", span.scope)
            return None, {}

    def _scrub_record(self, record: StepRecord, span: Span) -> None:
        for field in _TEXT_FIELDS:
            if text := getattr(record, field):
                setattr(record, field, sanitize_id(text) if field.endswith("_id") else sanitize_name(text))
        if record.error_message:
            record.error_message = self._scrubber.scrub_message(record.error_message, span.attributes)
