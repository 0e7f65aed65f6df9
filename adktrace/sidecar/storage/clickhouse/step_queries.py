"""Fetches permission decisions and artifact uses across turns."""

import time
from string.templatelib import Template

from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.span_rows import SPAN_COLUMNS, decode_span_row
from adktrace.sidecar.storage.clickhouse.sql import match_all, match_minutes
from adktrace.sidecar.storage.clickhouse.turn_queries import match_recent_rows
from adktrace.sidecar.storage.clickhouse.turn_rows import select_turns
from adktrace.sidecar.storage.intervals import DAY_NS, TREND_INTERVALS, narrow_period
from adktrace.sidecar.storage.queries import ArtifactQuery, ArtifactSearch, PermissionQuery, StepFilter
from adktrace.sidecar.storage.results.base import to_datetime, to_milliseconds
from adktrace.sidecar.storage.results.steps import (
    ArtifactHistory,
    ArtifactList,
    ArtifactSummary,
    Decision,
    DenialReport,
    PermissionLog,
)
from adktrace.sidecar.storage.span_fields import get_permission_fields
from adktrace.sidecar.storage.step_reports import (
    MAX_ARTIFACTS,
    ArtifactUse,
    build_artifact_versions,
    build_denial_report,
)

_MIN_RECENT_SPANS = 500_000
# The start time with a hash of the span id as its lowest 10 bits, because clocks with a low resolution give many ties.
_DECISION_ORDER = t"least(time_ns, 4611686018427387903) DIV 1024 * 1024 + toInt64(cityHash64(span_id) % 1024)"
_IS_DENIAL = t"details['decision'] = 'denied'"
_IS_ARTIFACT_USE = t"mapContains(details, 'operation')"
_ARTIFACT_SESSION = t"if(mapContains(details, 'session'), details['session'], session_id)"
_ARTIFACT_VERSION = t"toUInt64OrNull(details['version'])"


def select_steps(db: Database, step: str, *conditions: Template) -> Template:
    """Return the FROM and WHERE clauses for the unexpired, counted `step` steps that meet `conditions`."""
    # PREWHERE applies before FINAL, so it may test only what all versions of a row share.
    return t"""FROM spans FINAL PREWHERE step = {step}
        WHERE is_counted AND arrived_at > {db.get_expiry_time()} AND {match_all(conditions)}"""


def match_steps(params: StepFilter, first_ns: int, last_ns: int) -> Template:
    """Return a condition for the service and tool of `params`, from `first_ns` through `last_ns`."""
    period = t"{match_minutes(first_ns, last_ns)} AND time_ns BETWEEN {first_ns} AND {last_ns}"
    return match_all([period, t"service = {params.service}", t"tool = {params.tool}"])


def get_active_period(db: Database, first_ns: int, last_ns: int, latest_step_ns: int) -> tuple[int, int]:
    """Narrow `first_ns` and `last_ns` to the time in which turns ran."""
    last_ns = min(last_ns, time.time_ns())
    turns = select_turns(db, t"{match_minutes(0, last_ns)} AND start_ns <= {last_ns}")
    end_ns = t"start_ns + if(outcome IN ('running', 'lost'), 0, ifNull(duration_ns, 0))"
    [(oldest_ns, newest_ns)] = db.fetch_rows(t"SELECT min(start_ns), max({end_ns}) {turns}")
    return narrow_period(first_ns, last_ns, oldest_ns, newest_ns, latest_step_ns)


def list_permission_decisions(db: Database, params: PermissionQuery) -> PermissionLog:
    """Return one page of the decisions that match `params`, newest first."""
    conditions = [
        match_steps(params, *params.get_bounds_ns()),
        t"mapContains(details, 'decision')",
        t"details['decision'] = {params.decision}",
        t"details['decided_by'] = {params.decided_by}",
        t"{_DECISION_ORDER} < {params.cursor}",
    ]
    clauses = t"ORDER BY {_DECISION_ORDER} DESC LIMIT {params.limit + 1} WITH TIES"
    # Only the columns of the filter are scanned, and the payloads are read from the buckets that were found.
    for is_in_window in (match_recent_rows(db, t"spans", _MIN_RECENT_SPANS), t"1"):
        buckets = db.fetch_column(
            t"SELECT bucket {select_steps(db, 'permission', is_in_window, *conditions)} {clauses}"
        )
        if len(buckets) > params.limit:
            break
    steps = select_steps(db, "permission", t"bucket IN {list(set(buckets)):Array(UInt64)}", *conditions)
    rows = db.fetch_rows(t"SELECT {_DECISION_ORDER}, time_ns, {SPAN_COLUMNS} {steps} {clauses}")
    cursor = rows[params.limit - 1][0] if len(rows) > params.limit else None
    decisions = []
    for order, time_ns, *values in rows:
        row = decode_span_row(values)
        if order >= (cursor or 0) and row.step and row.parsed and row.parsed.record:
            span = row.parsed.span
            fields = get_permission_fields(span, row.parsed.record)._replace(tool=row.step.tool)
            wait_ns = row.parsed.record.get_total_duration_ns(span.duration_ns)
            step_ref = (row.step.turn_id or None, span.span_id.hex(), to_datetime(time_ns))
            decisions.append(Decision(*step_ref, span.service, *fields, to_milliseconds(wait_ns)))
    return PermissionLog(decisions, cursor)


def get_denial_report(db: Database, params: StepFilter) -> DenialReport:
    """Return the denial trends for `params`. Without `params.since`, they cover the last active day."""
    first_ns, last_ns = params.get_bounds_ns()
    denials = select_steps(db, "permission", _IS_DENIAL, match_steps(StepFilter(), first_ns, last_ns))
    first_ns, last_ns = get_active_period(db, first_ns, last_ns, db.fetch_column(t"SELECT max(time_ns) {denials}")[0])
    if not params.since:
        first_ns = max(first_ns, last_ns - DAY_NS)
    denials = select_steps(db, "permission", _IS_DENIAL, match_steps(params, first_ns, last_ns))
    interval = t"toUInt8(toInt128(time_ns - {first_ns}) * {TREND_INTERVALS} DIV {last_ns - first_ns + 1})"
    counts_by_tool: dict[str, list[int]] = {}
    for tool, index, count in db.fetch_rows(
        t"SELECT tool, {interval} AS index, count() {denials} GROUP BY tool, index"
    ):
        counts_by_tool.setdefault(tool, [0] * TREND_INTERVALS)[index] = count
    return build_denial_report(counts_by_tool, first_ns, last_ns)


def list_artifacts(db: Database, params: ArtifactSearch) -> ArtifactList:
    """Return the most recently used artifacts that match `params`."""
    has_name = t"positionCaseInsensitiveUTF8(details['name'], {params.name}) > 0"
    uses = select_steps(db, "artifact", _IS_ARTIFACT_USE, has_name, t"user_id = {params.user}")
    key = t"details['name'], details['app'], user_id, {_ARTIFACT_SESSION}"
    # Grouping the uses of all artifacts would need memory for each one, so the recent ones are selected first.
    for is_recent in (match_recent_rows(db, t"spans", _MIN_RECENT_SPANS), t"1"):
        query = t"SELECT cityHash64({key}) AS hash {uses} AND {is_recent} GROUP BY hash ORDER BY max(time_ns) DESC"
        if len(hashes := db.fetch_column(t"{query} LIMIT {MAX_ARTIFACTS + 1}")) > MAX_ARTIFACTS:
            break
    is_deletion = t"details['operation'] = 'delete'"
    rows = db.fetch_rows(t"""
        SELECT {key}, max({_ARTIFACT_VERSION}), countIf(details['operation'] = 'save'),
            countIf(details['operation'] = 'load'), max(time_ns) AS latest_ns,
            toBool(maxIf(time_ns, {is_deletion}) > maxIf(time_ns, NOT {is_deletion}))
        {uses} AND cityHash64({key}) IN {hashes:Array(UInt64)} GROUP BY {key} ORDER BY latest_ns DESC
    """)
    artifacts = [
        ArtifactSummary(name, app, user_id, session_id, version, saves, loads, to_datetime(time_ns), is_deleted)
        for name, app, user_id, session_id, version, saves, loads, time_ns, is_deleted in rows[:MAX_ARTIFACTS]
    ]
    return ArtifactList(artifacts, len(rows) > MAX_ARTIFACTS)


def get_artifact_history(db: Database, params: ArtifactQuery) -> ArtifactHistory | None:
    """Return the versions of the artifact `params.name`. Without `params.app`, the app is that of its latest use."""
    is_artifact = (
        t"details['name'] = {params.name} AND user_id = {params.user} AND {_ARTIFACT_SESSION} = {params.session}"
    )
    rows = db.fetch_rows(t"""
        SELECT nullIf(turn_id, ''), span_id, time_ns, details['operation'] AS operation, {_ARTIFACT_VERSION},
            toUInt64OrNull(details['size']), details['app']
        {select_steps(db, "artifact", _IS_ARTIFACT_USE, is_artifact, t"details['app'] = {params.app}")}
        ORDER BY time_ns
    """)
    if not (uses := [ArtifactUse(*row) for row in rows]):
        return None
    app = uses[-1].app
    versions = build_artifact_versions(use for use in uses if use.app == app)
    return ArtifactHistory(params.name, app, params.user, params.session, versions, partial=False)
