"""Formats one turn for the terminal, as a summary and a tree of steps."""

from collections.abc import Iterator, Mapping

from rich.text import Text

from adktrace.cli.output import (
    align_columns,
    console,
    escape_text,
    format_cost,
    format_local_time,
    format_outcome,
    format_tokens,
    format_total_cost,
    format_total_tokens,
    wrap_text,
)
from adktrace.semconv import attributes as names
from adktrace.sidecar.debugger.analysis import SpanNode, build_span_tree, find_first_failure
from adktrace.sidecar.debugger.formatting import format_count, format_duration
from adktrace.sidecar.storage.results.turns import TurnDetail, TurnSpan, Usage

_MAX_INDENT_LEVELS = 40
_MAX_MESSAGE_LENGTH = 300


def format_turn(turn: TurnDetail, include_stacks: bool = False) -> list[Text]:
    """Return the summary, the step tree and the first failure of `turn`, or every failure if `include_stacks`."""
    nodes = build_span_tree(turn.spans + turn.live_steps)
    lines = [*align_columns(_format_summary_rows(turn)), Text(), *_format_tree(nodes)]
    spans = [node.span for node in nodes] if include_stacks else [find_first_failure(nodes)]
    for span in spans:
        if span is not None and (error := span.error) is not None:
            title = "Failure" if include_stacks else "First failure"
            details = error.stack if include_stacks and error.stack else f"{error.type}: {error.message}"
            lines += [Text(), escape_text(f"{title}: {span.name}", "bold red")]
            lines += [escape_text(f"  {line}") for line in details.splitlines()]
    return lines


def format_model_rows(usage_by_model: Mapping[str, Usage]) -> Iterator[tuple[Text, str]]:
    """Yield a label and the calls, tokens and cost of each model."""
    for model, usage in usage_by_model.items():
        calls = format_count(usage.model_calls, "call")
        tokens = format_total_tokens(usage)
        yield _format_label("Model"), f"{model}: {calls}, {tokens}, {format_total_cost(usage)}"


def format_labels(labels: Mapping[str, str]) -> str:
    """Format a turn's `labels` in the form that --label accepts."""
    return ", ".join(f"{key}:{value}" for key, value in labels.items())


def _format_label(label: str) -> Text:
    return escape_text(label, "dim")


def _format_summary_rows(turn: TurnDetail) -> Iterator[tuple[Text, Text | str]]:
    yield _format_label("Turn"), Text.assemble(escape_text(turn.turn_id, "bold"), "  ", format_outcome(turn.outcome))
    identifiers = {"service": turn.service, "user": turn.user_id, "session": turn.session_id}
    fields = [f"{name} {value}" for name, value in identifiers.items() if value]
    yield _format_label("Started"), ", ".join([format_local_time(turn.started_at), *fields])
    if turn.labels:
        yield _format_label("Labels"), format_labels(turn.labels)
    duration = format_duration(turn.duration_ms)
    if split := turn.time_split:
        durations_ms = {
            "model": split.model_ms,
            "tools": split.tool_ms,
            "permission": split.permission_ms,
            "other": split.other_ms,
        }
        breakdown = [f"{name} {format_duration(value)}" for name, value in durations_ms.items() if value]
        duration += f": {', '.join(breakdown)}" if breakdown else ""
    yield _format_label("Time"), duration
    yield _format_label("Cost"), f"{format_total_cost(turn)} for {format_total_tokens(turn)}"
    yield from format_model_rows(turn.models)
    yield from _format_suspension_rows(turn)
    for finding in turn.findings:
        yield (
            _format_label("Finding"),
            escape_text(f"{finding.kind}: {finding.message} (span {finding.span_id})", "yellow"),
        )
    for score in turn.scores:
        yield _format_label("Score"), f"{score.name} {score.value:g}" + (f": {score.comment}" if score.comment else "")
    for turn_id in turn.related_turn_ids:
        yield _format_label("See also"), turn_id
    if turn.jaeger_url:
        yield _format_label("Jaeger"), turn.jaeger_url


def _format_suspension_rows(turn: TurnDetail) -> Iterator[tuple[Text, str]]:
    for part in turn.parts:
        start = f"{'resumed' if part.resumed else 'started'} {format_local_time(part.started_at)}"
        wait = "" if part.wait_ms is None else f" after {format_duration(part.wait_ms)}"
        fields = (start + wait, f"ran for {format_duration(part.duration_ms)}", part.outcome, part.process)
        yield _format_label("Part"), ", ".join(filter(None, fields))
    for approval in turn.approvals:
        decider = f" by {approval.approver or approval.decided_by}" if approval.decided_by else ""
        wait = "" if approval.wait_ms is None else f", waited {format_duration(approval.wait_ms)}"
        yield _format_label("Approval"), f"{approval.tool}: {approval.status}{decider}{wait}"


def _format_tree(nodes: list[SpanNode]) -> Iterator[Text]:
    tee, corner, vertical = ("|- ", "`- ", "|  ") if console.options.ascii_only else ("├─ ", "└─ ", "│  ")
    durations = [format_duration(node.span.duration_ms) for node in nodes]
    duration_width = max(map(len, durations), default=0)
    child_guides: list[str] = []
    for node, duration in zip(nodes, durations, strict=True):
        guide = child_guide = ""
        if node.parent_index is not None:
            parent_guide = child_guides[node.parent_index][: len(vertical) * _MAX_INDENT_LEVELS]
            guide = parent_guide + (corner if node.is_last_child else tee)
            child_guide = parent_guide + ("   " if node.is_last_child else vertical)
        child_guides.append(child_guide)
        prefix = Text.assemble(f"{duration:>{duration_width}}  ", (guide, "dim"))
        indent = escape_text(" " * (duration_width + 2) + child_guide, "dim")
        yield from wrap_text(_format_step(node.span), prefix, indent)


def _format_step(span: TurnSpan) -> Text:
    name = f"{span.step} {span.name}" if span.status and not span.name.startswith(span.step or "") else span.name
    parts = [escape_text(name, "red" if span.outcome == "error" else "")]
    if span.outcome != "ok":
        parts.append(format_outcome(span.status or span.outcome))
    if details := [detail for detail in _format_step_details(span) if detail]:
        parts.append(escape_text(", ".join(details), "dim"))
    return Text("  ").join(parts)


def _format_step_details(span: TurnSpan) -> Iterator[str]:
    """Yield the details that follow the name of `span`. A detail that does not apply is an empty string."""

    def format_attribute(template: str, key: str) -> str:
        value = span.attributes.get(key)
        return "" if value in (None, "") else template.format(value)

    if span.step == "model" and span.counted and span.outcome == "ok":
        yield format_tokens(span.input_tokens, span.output_tokens)
        yield format_cost(span.cost_usd)
        yield "truncated" if span.attributes.get(names.FINISH_REASONS) == ["length"] else ""
    elif span.step == "permission" and span.outcome in ("cancelled", "suspended"):
        yield format_attribute('reason "{}"', names.PERMISSION_REASON)
    elif span.step == "permission":
        decision = "allowed " if span.attributes.get(names.PERMISSION_OUTCOME) == "allowed" else ""
        approver = format_attribute(" ({})", names.PERMISSION_APPROVER)
        rule = format_attribute(" ({})", names.PERMISSION_RULE)
        yield decision + format_attribute("by {}", names.PERMISSION_DECIDED_BY) + (approver or rule)
        yield format_attribute('reason "{}"', names.PERMISSION_REASON)
    elif span.step == "artifact":
        yield format_attribute("{}", names.ARTIFACT_NAME)
        is_missing = span.attributes.get(names.ARTIFACT_MISSING)
        yield "missing" if is_missing else format_attribute("version {}", names.ARTIFACT_VERSION)
    if span.changed_keys:
        yield "changed " + " and ".join(span.changed_keys)
    if span.error:
        yield ": ".join(filter(None, (span.error.type, span.error.message.partition("\n")[0][:_MAX_MESSAGE_LENGTH])))
    yield span.location or ""
