"""Extracts the columns by which steps are queried across turns."""

from adktrace.metrics.recording import get_artifact_outcome
from adktrace.otlp.span import Span
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import UNKNOWN
from adktrace.sidecar.storage.clickhouse.span_rows import StepColumns
from adktrace.sidecar.storage.error_codes import find_error_codes
from adktrace.sidecar.storage.span_fields import get_artifact_key, get_raising_location, get_span_error
from adktrace.sidecar.storage.turn_summary import MAX_INT64


def build_step_columns(span: Span, record: StepRecord) -> StepColumns:
    """Return the columns for `span`, whose reconciled record is `record`."""
    step, details = record.step, {}
    if record.outcome == "error":
        details["error_type"], message = get_span_error(span, record)
        if step == "tool":
            details |= {"message": message, "location": get_raising_location(span), "codes": find_error_codes(message)}
    if step == "permission" and record.decision:
        details |= {"decision": record.decision, "decided_by": record.decided_by}
    elif step == "artifact" and record.operation != "list" and get_artifact_outcome(record) == "ok":
        app, _, session_id, name = get_artifact_key(span, record)
        details |= {"operation": record.operation, "app": app, "name": name}
        optional = {"version": record.version, "size": record.size, "session": session_id}
        if session_id == record.session_id:
            del optional["session"]
        details |= {key: str(value) for key, value in optional.items() if value is not None}
    has_usage = step == "model" and record.outcome != "skipped"
    return StepColumns(
        record.turn_id,
        record.session_id,
        record.user_id,
        step,
        record.outcome,
        record.counted,
        record.agent,
        (record.model or record.response_model or UNKNOWN) if step == "model" else "",
        (record.tool or UNKNOWN) if step in ("tool", "permission") else "",
        record.input_tokens if has_usage else None,
        record.output_tokens if has_usage else None,
        min(record.cost, MAX_INT64) if has_usage and record.cost is not None else None,
        details,
    )
