"""Reads and writes the table `spans`, whose rows are spans and live reports."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from string.templatelib import Template
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import orjson

from adktrace.otlp.messages import ShallowSpan
from adktrace.otlp.requests import Source, join_request, read_span, split_request
from adktrace.semconv.live_report import LiveStep
from adktrace.semconv.values import NANOSECONDS_PER_SECOND
from adktrace.sidecar.parser import ParsedSpan, parse_stored_span
from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.sql import MINUTE_NS
from adktrace.sidecar.storage.scores import ReceivedScore, find_scores
from adktrace.sidecar.storage.span_labels import parse_labels
from adktrace.sidecar.storage.turn_summary import RunningTurn

type RowKind = Literal["other", "first_party", "third_party", "report"]
type RowKey = tuple[bytes, int, bytes]
"""The trace id, start time and span id."""

_TEXT, _NAME, _COUNT = "String", "LowCardinality(String)", "Nullable(UInt64)"
_COLUMN_TYPES = {
    "trace_id": "FixedString(16)",
    "start_ns": "UInt64",
    "span_id": "FixedString(8)",
    "kind": "Enum8('other' = 0, 'first_party' = 1, 'third_party' = 2, 'report' = 3)",
    "arrived_at": "UInt32",
    "version": "UInt128",
    "parent_id": _TEXT,
    "length_ns": "UInt64",
    "service": _NAME,
    "source": _NAME,
    "payload": _TEXT,
    "score_target": _TEXT,
    **dict.fromkeys(("turn_id", "session_id", "user_id"), _TEXT),
    **dict.fromkeys(("step", "outcome"), _NAME),
    "is_counted": "Bool",
    **dict.fromkeys(("agent", "model", "tool"), _NAME),
    **dict.fromkeys(("input_tokens", "output_tokens", "cost"), _COUNT),
    "details": "Map(String, String)",
}
SPAN_COLUMNS = Template(", ".join(_COLUMN_TYPES))

_UINT64_MASK = 2**64 - 1
_HEADER_FIELDS = ("trace_id", "span_id", "parent_span_id", "start_time_unix_nano", "end_time_unix_nano")
# In a payload, these stand for the turn, session and user id. UTF-8 has none of their bytes.
_ID_MARKERS = (b"\xff\xfe", b"\xff\xfd", b"\xff\xfc")
_ESCAPED_BYTE = b"\xff\xff"
_MARKER = re.compile(rb"\xff[\xfc-\xff]")
_MIN_REPLACED_LENGTH = 8
_TRACE_ID = re.compile("[0-9a-f]{32}")


class StepColumns(NamedTuple):
    """The step that a span describes, given the other spans of its trace."""

    turn_id: str = ""
    session_id: str = ""
    user_id: str = ""
    step: str = ""
    outcome: str = ""
    is_counted: bool = False
    agent: str = ""
    model: str = ""
    tool: str = ""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: int | None = None
    details: Mapping[str, str] = MappingProxyType({})


class TurnReport(NamedTuple):
    """A live report of `turn` with the outcome RUNNING or LOST, as of the Unix time `recorded_ns`."""

    turn: RunningTurn
    outcome: str
    recorded_ns: int


@dataclass(slots=True, eq=False)
class SpanRow:
    """A row with either a span or a report."""

    key: RowKey
    kind: RowKind
    arrived_at: int
    version: int
    """The upper 64 bits are the time of the write that added the row. The lower ones increase when `step` changes."""
    parsed: ParsedSpan | None = None
    report: TurnReport | None = None
    step: StepColumns | None = None
    """The stored columns, or None if the row is not stored yet."""
    is_shared: bool = False
    """Whether another write has stored a version of the row."""
    turn_id: str = field(init=False, default="")
    """The first-party turn that the row itself names."""
    scores: Sequence[ReceivedScore] = field(init=False, default=())
    """They have one target."""

    def __post_init__(self) -> None:
        if self.report:
            self.turn_id = self.report.turn.turn_id
        elif parsed := self.parsed:
            self.turn_id = parsed.record.turn_id if parsed.record and parsed.is_first_party else ""
            if parsed.span.events:
                self.scores = list(find_scores([parsed]))

    def list_linked_trace_ids(self) -> list[bytes]:
        """Return the traces whose turns depend on all of the trace's spans because of this row."""
        trace_ids = [self.key[0]] if self.needs_reconciliation else []
        if self.scores and _TRACE_ID.fullmatch(target_id := self.scores[0].target_id):
            trace_ids.append(bytes.fromhex(target_id))
        return trace_ids

    @property
    def needs_reconciliation(self) -> bool:
        """Whether the span has a step or labels, and does not name their turn."""
        if self.kind == "other" and self.parsed:
            return bool(parse_labels(self.parsed.span.attributes))
        return self.kind == "third_party"


def create_span_row(parsed: ParsedSpan, arrived_at: int, version: int) -> SpanRow:
    """Return a row for the received span `parsed`."""
    span = parsed.span
    kind: RowKind = "first_party" if parsed.is_first_party else "third_party" if parsed.record else "other"
    return SpanRow((span.trace_id, span.start_ns, span.span_id), kind, arrived_at, version, parsed)


def create_report_row(report: TurnReport, version: int) -> SpanRow:
    """Return a row for `report`. Its key is stable, so that it replaces earlier reports of the same parts."""
    turn = report.turn
    start_ns = max(0, report.recorded_ns - int((turn.report_age_seconds + turn.age_seconds) * NANOSECONDS_PER_SECOND))
    root_ids = sorted(step.span_id for step in turn.steps if step.step == "task" or step.origin == "turn")
    span_id = blake2b(" ".join([turn.turn_id, *root_ids]).encode(), digest_size=8).digest()
    key = (turn.trace_id[:16].ljust(16, b"\0"), start_ns - start_ns % MINUTE_NS, span_id)
    return SpanRow(key, "report", report.recorded_ns // NANOSECONDS_PER_SECOND, version, report=report)


def insert_span_rows(db: Database, rows: Iterable[SpanRow]) -> None:
    """Store `rows`."""
    db.insert_rows("spans", _COLUMN_TYPES, list(map(_encode_row, rows)))


def fetch_span_rows(
    db: Database, condition: Template, known_rows: Mapping[RowKey, SpanRow] = MappingProxyType({})
) -> list[SpanRow]:
    """Return the latest version of each unexpired row that meets `condition`, if it is news to `known_rows`.

    `condition` must have the same value for all versions of a row.
    """
    rows: dict[RowKey, SpanRow] = {}
    query = t"SELECT {SPAN_COLUMNS} FROM spans PREWHERE ({condition}) AND arrived_at > {db.get_expiry_time()}"
    for values in db.fetch_rows(query):
        key = (values[0], values[1], values[2])
        if (other := rows.get(key) or known_rows.get(key)) is None or other.version < values[5]:
            rows[key] = decode_span_row(values)
        elif not other.is_shared:
            rows[key], other.is_shared = other, True
    return list(rows.values())


def match_scores(turn_ids: list[str], trace_ids: list[bytes]) -> Template:
    """Return a condition for the rows with a score for one of `turn_ids` or `trace_ids`."""
    return t"(score_target IN {turn_ids} OR length(score_target) = 32 AND unhex(score_target) IN {trace_ids})"


def match_traces(trace_ids: list[bytes]) -> Template:
    """Return a condition for the rows of `trace_ids`."""
    return t"trace_id IN {trace_ids:Array(FixedString(16))}"


def decode_span_row(values: Sequence[Any]) -> SpanRow:
    """Convert the `values` of SPAN_COLUMNS."""
    trace_id, start_ns, span_id, kind, arrived_at, version, parent_id, length_ns, _, source, payload = values[:11]
    key, step = (trace_id, start_ns, span_id), StepColumns(*values[12:])
    if kind == "report":
        return SpanRow(key, kind, arrived_at, version, None, _decode_report(payload), step, is_shared=True)
    replacements = dict(zip(_ID_MARKERS, map(str.encode, step[:3]), strict=True)) | {_ESCAPED_BYTE: b"\xff"}
    message = ShallowSpan.FromString(_MARKER.sub(lambda match: replacements[match[0]], payload))
    message.trace_id, message.span_id, message.parent_span_id = trace_id, span_id, parent_id
    message.start_time_unix_nano, message.end_time_unix_nano = start_ns, (start_ns + length_ns) & _UINT64_MASK
    source = _decode_source(source)
    span, raw = read_span(source, message.SerializeToString())
    return SpanRow(key, kind, arrived_at, version, parse_stored_span(source, raw, span), None, step, is_shared=True)


def _encode_row(row: SpanRow) -> tuple[Any, ...]:
    step, header = row.step or StepColumns(), (*row.key, row.kind, row.arrived_at, row.version)
    if (parsed := row.parsed) is None:
        payload = orjson.dumps(row.report, default=_encode_report_value)
        return (*header, b"", 0, "", b"", payload, "", *step)
    span, message = parsed.span, ShallowSpan.FromString(parsed.raw)
    for name in _HEADER_FIELDS:
        message.ClearField(name)
    # Compression would store each id once more for every turn.
    payload = message.SerializeToString().replace(b"\xff", _ESCAPED_BYTE)
    for id, marker in zip(step[:3], _ID_MARKERS, strict=True):
        if len(id) >= _MIN_REPLACED_LENGTH:
            payload = payload.replace(id.encode(), marker)
    length_ns, source = (span.end_ns - span.start_ns) & _UINT64_MASK, _encode_source(parsed.source)
    score_target = row.scores[0].target_id if row.scores else ""
    return (*header, span.parent_id, length_ns, span.service, source, payload, score_target, *step)


def _encode_report_value(value: Any) -> Any:
    """Encode named tuples by field name, so that a stored report stays valid when fields are added."""
    return value.hex() if isinstance(value, bytes) else value._asdict()


def _decode_report(payload: bytes) -> TurnReport:
    report = orjson.loads(payload)
    turn = report["turn"]
    turn |= {"trace_id": bytes.fromhex(turn["trace_id"]), "steps": [LiveStep(**step) for step in turn["steps"]]}
    return TurnReport(RunningTurn(**turn), report["outcome"], report["recorded_ns"])


@lru_cache(maxsize=64)
def _encode_source(source: Source) -> bytes:
    return join_request([(source, [])])


@lru_cache(maxsize=64)
def _decode_source(request: bytes) -> Source:
    return next(split_request(request))[0]
