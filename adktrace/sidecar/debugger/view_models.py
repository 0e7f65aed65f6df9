"""Data prepared for the templates: a turn's waterfall, a step's state diffs and dropped attributes, and open steps."""

import glob
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from difflib import unified_diff
from itertools import islice
from math import ceil
from typing import Any, NamedTuple

from adktrace.semconv import attributes as names
from adktrace.semconv.attributes import DROPPED_ATTRIBUTES
from adktrace.semconv.live_report import RUNNING
from adktrace.semconv.values import parse_text
from adktrace.sidecar.debugger.analysis import SpanNode, build_span_tree
from adktrace.sidecar.debugger.formatting import format_json, format_value, parse_json
from adktrace.sidecar.live import OpenStep
from adktrace.sidecar.storage.queries import StepChoice
from adktrace.sidecar.storage.results.turns import TurnDetail, TurnSpan

# A browser takes seconds to lay out 10,000 rows.
ROWS_PER_PAGE = 250
MAX_STATE_DIFFS = 200

# A diff takes superlinear time, so a value with more lines is shown as entirely replaced.
_MAX_DIFF_LINES = 1000
_SEARCHED_ATTRIBUTES = (
    names.ARTIFACT_NAME,
    names.CALLBACK_FUNCTION,
    names.TOOL_CALL_ID,
    names.PERMISSION_RESOURCE,
    names.TASK_ID,
)


class WaterfallRow(NamedTuple):
    """One step. Its bar's position and width are percentages of the timeline."""

    span: TurnSpan
    depth: int
    has_children: bool
    left_percent: float
    width_percent: float


class Waterfall:
    """One page of the steps of `turn`, filtered and selected by `params`.

    Without `params.step`, the selected step is the first search match, the first failure or the last blocked step.
    """

    def __init__(self, turn: TurnDetail, params: StepChoice) -> None:
        nodes = build_span_tree(turn.spans + turn.live_steps)
        self.spans = [node.span for node in nodes]
        timed_spans = [span for span in self.spans if span.duration_ms is not None]
        self._start_ns = min((span.start_ns for span in timed_spans), default=0)
        self._waits_ms = [
            (part.started_at.timestamp() * 1000 - self._start_ns / 1e6 - part.wait_ms, part.wait_ms)
            for part in turn.parts
            if part.wait_ms
        ]
        """The offset and the length of each wait between two parts. The timeline omits them."""
        self.duration_ms = max((self._get_offset_ms(span, span.duration_ms or 0) for span in timed_spans), default=0)

        match_indexes = []
        if query := (params.find or "").strip().casefold():
            match_indexes = [index for index, span in enumerate(self.spans) if query in _build_search_text(span)]
            nodes = _select_with_ancestors(nodes, match_indexes)
        self.row_count = len(nodes)
        self.page_count = max(1, ceil(len(nodes) / ROWS_PER_PAGE))

        index_by_span_id = {node.span.span_id: index for index, node in enumerate(nodes)}
        candidate_ids = (
            params.step,
            self.spans[match_indexes[0]].span_id if match_indexes else None,
            turn.first_failure,
            next((node.span.span_id for node in reversed(nodes) if node.span.location), None),
        )
        selected_index = next((index_by_span_id[id] for id in candidate_ids if id and id in index_by_span_id), 0)

        self.page = min(max(params.page, 0) or selected_index // ROWS_PER_PAGE + 1, self.page_count)
        self.first_index = (self.page - 1) * ROWS_PER_PAGE
        page_indexes = range(self.first_index, min(self.first_index + ROWS_PER_PAGE, len(nodes)))
        self.rows = [self._build_row(nodes, index) for index in page_indexes]
        if selected_index not in page_indexes:
            selected_index = self.first_index
        self.selected_span = nodes[selected_index].span if nodes else None

    def get_ended_steps(self, kind: str) -> list[TurnSpan]:
        """Return the steps of `kind` that have ended, on all pages."""
        return [span for span in self.spans if span.step == kind and not span.status]

    def get_state_writers(self) -> list[tuple[str, list[TurnSpan]]]:
        """Return each state key with the steps that wrote it, ordered by end time."""
        spans_by_key: defaultdict[str, list[TurnSpan]] = defaultdict(list)
        for span in sorted((span for span in self.spans if span.changed_keys), key=lambda span: span.end_ns or 0):
            for key in span.changed_keys:
                spans_by_key[key].append(span)
        return sorted(spans_by_key.items(), key=lambda item: item[0])

    def _get_offset_ms(self, span: TurnSpan, elapsed_ms: float = 0) -> float:
        """Return the position on the timeline that is `elapsed_ms` after the start of `span`."""
        offset_ms = (span.start_ns - self._start_ns) / 1e6 + elapsed_ms
        return offset_ms - sum(min(max(offset_ms - start_ms, 0), wait_ms) for start_ms, wait_ms in self._waits_ms)

    def _build_row(self, nodes: list[SpanNode], index: int) -> WaterfallRow:
        span, depth, _, _ = nodes[index]
        scale = 100 / (self.duration_ms or 1)
        left = width = 0.0
        if span.duration_ms is not None:
            left = self._get_offset_ms(span) * scale
            width = self._get_offset_ms(span, span.duration_ms) * scale - left
        has_children = index + 1 < len(nodes) and nodes[index + 1].depth > depth
        return WaterfallRow(span, depth, has_children, round(min(left, 99.5), 2), round(max(width, 0.5), 2))


def _build_search_text(span: TurnSpan) -> str:
    values = [parse_text(span.attributes.get(key)) for key in _SEARCHED_ATTRIBUTES]
    return "\n".join((span.name, span.step or "", span.outcome, span.span_id, *span.changed_keys, *values)).casefold()


def _select_with_ancestors(nodes: list[SpanNode], indexes: list[int]) -> list[SpanNode]:
    selected_indexes: set[int | None] = set(indexes)
    for index in reversed(range(len(nodes))):
        if index in selected_indexes:
            selected_indexes.add(nodes[index].parent_index)
    return [node for index, node in enumerate(nodes) if index in selected_indexes]


class StateDiff(NamedTuple):
    """The change that a step made to one state key."""

    key: str
    lines: list[tuple[str, str]] | None
    """Pairs of a marker (`+`, `-`, a space, or `@` for omitted lines) and text. None if no values were captured."""


def build_state_diffs(span: TurnSpan) -> list[StateDiff]:
    """Return a diff for each state key that `span` changed, up to MAX_STATE_DIFFS keys."""
    captured = parse_json(span.attributes.get(names.STATE_CHANGES))
    changes = captured if isinstance(captured, dict) else {}
    keys = islice(dict.fromkeys(span.changed_keys), MAX_STATE_DIFFS)
    return [StateDiff(key, _build_diff_lines(changes.get(key))) for key in keys]


def _build_diff_lines(change: Any) -> list[tuple[str, str]] | None:
    if not isinstance(change, dict):
        return None
    before, after = (format_json(change[side]).split("\n") if side in change else [] for side in ("before", "after"))
    if before == after:
        lines = [" " + line for line in after]
    elif max(len(before), len(after)) > _MAX_DIFF_LINES:
        lines = ["-" + line for line in before] + ["+" + line for line in after]
    else:
        # The first three lines are the file headers and the first hunk header.
        lines = list(unified_diff(before, after))[3:]
    return [(line[0], "⋯" if line[0] == "@" else format_value(line[1:])) for line in lines]


class LeafStep(NamedTuple):
    """An open step that has no open child."""

    step: OpenStep
    parent: OpenStep | None


def find_leaf_steps(steps: Sequence[OpenStep]) -> list[LeafStep]:
    """Return the leaves of `steps` in their order, except that those with the status `running` come last."""
    steps_by_key = {(step.trace_id, step.span_id): step for step in steps if step.span_id}
    parent_keys = {
        (step.trace_id, step.parent_span_id) for step in steps if step.parent_span_id not in ("", step.span_id)
    }
    leaves = [
        LeafStep(step, steps_by_key.get((step.trace_id, step.parent_span_id)))
        for step in steps
        if (step.trace_id, step.span_id) not in parent_keys
    ]
    return sorted(leaves, key=lambda leaf: leaf.step.status == RUNNING)


MAX_ROW_COUNT = 100

_LIST_INDEX_SUFFIX = re.compile(r"\.\d+(?:\..*)?$")
# Commas and spaces separate the flag's values. Control characters are unsafe to paste into a terminal.
_UNSAFE_CHARACTER = re.compile(r"[,\s\x00-\x1f\x7f-\x9f]|^-")


def describe_dropped_attributes(span: TurnSpan) -> list[tuple[str, str]]:
    """Return each key dropped from `span` with its flag. The keys of a flattened list share one row."""
    keys = span.attributes.get(DROPPED_ATTRIBUTES)
    flags_by_key: dict[str, str] = {}
    for key in map(parse_text, keys if type(keys) is list else ()):
        prefix = _LIST_INDEX_SUFFIX.sub("", key)
        suffix = "" if prefix == key else ".*"
        pattern = _UNSAFE_CHARACTER.sub("?", glob.escape(prefix)) + suffix
        flags_by_key[prefix + suffix] = f"--keep-attribute {shlex.quote(pattern)}"
    return list(flags_by_key.items())[:MAX_ROW_COUNT]
