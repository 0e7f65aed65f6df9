"""Builds the rows of `turns` from a RowSet, with the logic that all backends share."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache

from adktrace.metrics.recording import MetricDelta
from adktrace.otlp.span import MAX_TIME_NS
from adktrace.sidecar.storage.clickhouse.row_set import RowSet, get_first_arrival_ns
from adktrace.sidecar.storage.clickhouse.span_rows import SpanRow
from adktrace.sidecar.storage.clickhouse.turn_rows import TurnRow
from adktrace.sidecar.storage.finding_evidence import EVIDENCE_STEPS, TurnEvidence, collect_third_party_evidence
from adktrace.sidecar.storage.findings import detect_findings, reduce_evidence
from adktrace.sidecar.storage.reconciliation import ReconciledTrace
from adktrace.sidecar.storage.scores import apply_score
from adktrace.sidecar.storage.span_labels import collect_labels, limit_labels
from adktrace.sidecar.storage.span_text import build_document, extract_texts
from adktrace.sidecar.storage.text_search import expand_name
from adktrace.sidecar.storage.trace_ledger import TraceLedger
from adktrace.sidecar.storage.turn_summary import RUNNING, Turn

_expand_cached_name = lru_cache(maxsize=1024)(expand_name)


@dataclass(slots=True)
class RowTotals:
    """Values that never decrease when a set of rows grows."""

    count: int = 0
    arrived_at: int = 0
    is_shared: bool = False

    @classmethod
    def from_rows(cls, rows: Collection[SpanRow]) -> RowTotals:
        """Return the totals of the non-empty `rows`."""
        return cls(len(rows), max(row.arrived_at for row in rows), any(row.is_shared for row in rows))

    def __add__(self, other: RowTotals) -> RowTotals:
        arrived_at = max(self.arrived_at, other.arrived_at)
        return RowTotals(self.count + other.count, arrived_at, self.is_shared or other.is_shared)


@dataclass(slots=True)
class Summary:
    """A turn, and what its row is built from. `turn` is None if a trace's steps are all inside first-party turns."""

    rows: list[SpanRow]
    """The rows that can determine its start time."""
    turn: Turn | None = None
    evidence: TurnEvidence = field(default_factory=TurnEvidence)
    texts: list[str] = field(default_factory=list)
    span_totals: RowTotals = field(default_factory=RowTotals)
    score_totals: RowTotals = field(default_factory=RowTotals)
    report_ns: int = 0

    @property
    def totals(self) -> RowTotals:
        """The totals of all rows that the summary depends on."""
        return self.span_totals + self.score_totals

    @property
    def version(self) -> int:
        """A number that grows with the set of rows. The arrival time keeps it growing when rows expire."""
        totals = self.totals
        return totals.arrived_at << 96 | totals.count << 64 | self.report_ns

    def list_possible_starts_ns(self) -> set[int]:
        """Return a time in each minute in which the summary of any subset of the rows can start."""
        untimed_rows = (row for row in self.rows if row.parsed is None or row.parsed.span.duration_ns is None)
        return {min(row.key[1], MAX_TIME_NS) for row in self.rows} | {
            get_first_arrival_ns([row]) for row in untimed_rows
        }

    def build_row(self, turn: Turn, version: int) -> TurnRow:
        """Return the row that stores `turn` as `version`."""
        names = (turn.service, turn.agent, *turn.tools, *turn.usage, *turn.labels.values())
        search_text = f" {build_document([*sorted(map(_expand_cached_name, names)), *self.texts])} "
        is_in_session = turn.outcome != RUNNING and turn.session_id and self.evidence.model_calls
        evidence = reduce_evidence(self.evidence).serialize() if is_in_session else ""
        return TurnRow(turn, self.totals.arrived_at, version, self.span_totals.arrived_at, search_text, evidence)


def build_summaries(row_set: RowSet) -> dict[str, Summary]:
    """Return the summaries by turn id. Their findings are those of a session's first turn."""
    summaries = {id: _summarize_first_party_rows(row_set, id, rows) for id, rows in row_set.rows_by_turn.items()}
    for trace_id, trace in row_set.traces.items():
        rows = row_set.rows_by_trace[trace_id]
        if any(row.kind == "third_party" for row in rows):
            summary = summaries.setdefault(trace_id.hex(), Summary(rows))
            summary.turn = trace.turn or summary.turn
        _add_reconciled_trace(summaries, trace)
    _add_dependencies(row_set, summaries)
    score_rows = row_set.group_score_rows()
    for turn_id, summary in summaries.items():
        if turn := summary.turn:
            turn.collapse_excess_models()
            turn.labels = limit_labels(turn.labels)
            for score in (score for row in score_rows.get(turn_id, ()) for score in row.scores):
                apply_score(turn, score, MetricDelta())
            if turn.outcome != RUNNING:
                turn.findings = detect_findings(turn, summary.evidence, None)
    return summaries


def _summarize_first_party_rows(row_set: RowSet, turn_id: str, rows: list[SpanRow]) -> Summary:
    turn = Turn(turn_id, get_first_arrival_ns(rows))
    summary = Summary(rows, turn, span_totals=RowTotals.from_rows(rows))
    for row in sorted((row for row in rows if row.report), key=lambda row: row.version):
        if report := row.report:
            turn.apply_live_report(report.turn, report.recorded_ns, report.outcome)
            summary.report_ns = row.version >> 64
    # Root spans usually come last. Adding a root first finalizes its turn, so the other spans need no ranking.
    for row in reversed(rows):
        if (parsed := row.parsed) and (record := parsed.record) and not row_set.is_duplicate(row):
            turn.add_step(parsed.span, record, is_first_party=True)
            turn.trace_ids.add(row.key[0])
            summary.texts += extract_texts(parsed, turn)
            if record.step in EVIDENCE_STEPS:
                summary.evidence.add_step(parsed.span, record)
    return summary


def _add_reconciled_trace(summaries: dict[str, Summary], trace: ReconciledTrace) -> None:
    additions, evidence = trace.sum_first_party_additions(), collect_third_party_evidence(trace.calls)
    for turn_id, nodes in trace.group_nodes_by_turn().items():
        if (summary := summaries.get(turn_id)) and (turn := summary.turn):
            spans = [node.parsed for node in nodes if not node.parsed.is_first_party]
            summary.texts += [text for parsed in spans for text in extract_texts(parsed)]
            summary.evidence.add_evidence(evidence.get(turn_id) or TurnEvidence())
            TraceLedger().replace_addition(turn, additions.get(turn_id))
            if not turn.is_third_party:
                turn.labels = collect_labels((parsed.span for parsed in spans), ()) | turn.labels


def _add_dependencies(row_set: RowSet, summaries: dict[str, Summary]) -> None:
    """Add the rows of linked traces, and every score that may belong to a turn, to the totals of `summaries`."""
    turn_ids_by_target: defaultdict[str, set[str]] = defaultdict(set)
    for trace_id in row_set.linked_trace_ids:
        rows = row_set.rows_by_trace[trace_id]
        totals = RowTotals.from_rows(rows)
        turn_ids_by_target[trace_id.hex()] = {row.turn_id or trace_id.hex() for row in rows} & summaries.keys()
        for turn_id in turn_ids_by_target[trace_id.hex()]:
            summaries[turn_id].span_totals += totals
    for target_id, rows in row_set.score_rows.items():
        totals = RowTotals.from_rows(rows)
        for turn_id in {target_id, *turn_ids_by_target[target_id]} & summaries.keys():
            summaries[turn_id].score_totals += totals
