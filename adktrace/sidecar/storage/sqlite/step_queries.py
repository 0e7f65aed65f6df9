"""Fetches permission decisions and artifact uses across turns."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import orjson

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
from adktrace.sidecar.storage.span_fields import PermissionFields
from adktrace.sidecar.storage.sqlite.ids import compute_checksum, pack_id, unpack_id
from adktrace.sidecar.storage.sqlite.sql import JSON_LIST, WhereClause, fetch_rows, fetch_value
from adktrace.sidecar.storage.step_reports import (
    MAX_ARTIFACTS,
    ArtifactUse,
    build_artifact_versions,
    build_denial_report,
)


def list_permission_decisions(db: sqlite3.Connection, params: PermissionQuery) -> PermissionLog:
    """Return one page of the decisions that match `params`, in reverse order of arrival."""
    where = build_step_filter(params, "time_ns", *params.get_bounds_ns())
    where.add_condition("+decision = ?", params.decision)
    where.add_condition("decided_by = ?", params.decided_by)
    where.add_condition("id < ?", params.cursor)
    text_columns = ("service", *PermissionFields._fields)
    query = f"id, wait_ns, {', '.join(text_columns)} FROM permissions WHERE {where} ORDER BY id DESC LIMIT ?"
    rows = sorted(fetch_steps(db, query, [*where.values, params.limit + 1]), key=lambda row: -row[3])
    decisions = [
        Decision(
            turn_id,
            span_id.hex(),
            to_datetime(time_ns),
            **dict(zip(text_columns, texts, strict=True)),
            wait_ms=to_milliseconds(wait_ns),
        )
        for turn_id, span_id, time_ns, _, wait_ns, *texts in rows[: params.limit]
    ]
    return PermissionLog(decisions, rows[params.limit - 1][3] if len(rows) > params.limit else None)


def get_denial_report(db: sqlite3.Connection, params: StepFilter) -> DenialReport:
    """Return the denial trends for `params`. Without `params.since`, they cover the last active day."""
    first_ns, last_ns = params.get_bounds_ns()
    latest_query = "SELECT max(time_ns) FROM permissions WHERE decision = 'denied' AND time_ns <= ?"
    first_ns, last_ns = get_active_period(db, first_ns, last_ns, fetch_value(db, latest_query, last_ns) or 0)
    if not params.since:
        first_ns = max(first_ns, last_ns - DAY_NS)
    where = build_step_filter(params, "+time_ns", first_ns, last_ns)
    boundaries = [
        first_ns - ((first_ns - last_ns - 1) * index // TREND_INTERVALS) for index in range(TREND_INTERVALS + 1)
    ]
    query = f"""
        SELECT tool, key, count(*) FROM json_each(?) CROSS JOIN permissions
        WHERE decision = 'denied' AND time_ns >= json_extract(value, '$[0]')
        AND time_ns < json_extract(value, '$[1]') AND {where} GROUP BY key, tool
    """
    counts_by_tool: defaultdict[str, list[int]] = defaultdict(lambda: [0] * TREND_INTERVALS)
    for tool, index, count in fetch_rows(db, query, [orjson.dumps(list(pairwise(boundaries))).decode(), *where.values]):
        counts_by_tool[tool][index] = count
    return build_denial_report(counts_by_tool, first_ns, last_ns)


def list_artifacts(db: sqlite3.Connection, params: ArtifactSearch) -> ArtifactList:
    """Return the most recently used artifacts that match `params`."""
    where = WhereClause()
    # LIKE rejects most rows at half the cost of the exact test. A wildcard in the name only makes it less selective.
    where.add_condition("name LIKE '%' || substr(?, 1, 100) || '%'", params.name)
    where.add_condition("instr(lower(name), lower(?))", params.name)
    where.add_condition("outcome = 'ok'")
    where.add_condition("user_id = ?", params.user and pack_id(params.user))
    # The scan stops once it has found enough artifacts. Their counts then cover all of their uses.
    recent = f"SELECT DISTINCT checksum FROM artifact_uses NOT INDEXED WHERE {where} ORDER BY id DESC LIMIT ?"
    checksums = fetch_value(db, f"SELECT json_group_array(checksum) FROM ({recent})", *where.values, MAX_ARTIFACTS + 1)
    query = f"""
        SELECT max(time_ns) AS latest, name, app, user_id, session_id, max(version), sum(operation = 'save'),
            sum(operation = 'load'), max(time_ns * (operation = 'delete')) > max(time_ns * (operation != 'delete'))
        FROM artifact_uses WHERE checksum IN {JSON_LIST} AND {where}
        GROUP BY name, app, user_id, session_id ORDER BY latest DESC LIMIT {MAX_ARTIFACTS + 1}
    """
    rows = sorted(fetch_rows(db, query, [checksums, *where.values]), key=lambda row: -row[0])
    artifacts = [
        ArtifactSummary(
            name=name,
            app=app,
            user_id=unpack_id(user_id),
            session_id=unpack_id(session_id),
            highest_version=version,
            saves=save_count,
            loads=load_count,
            last_used=to_datetime(time_ns),
            deleted=bool(is_deleted),
        )
        for time_ns, name, app, user_id, session_id, version, save_count, load_count, is_deleted in rows[:MAX_ARTIFACTS]
    ]
    return ArtifactList(artifacts, len(rows) > MAX_ARTIFACTS)


def get_artifact_history(db: sqlite3.Connection, params: ArtifactQuery) -> ArtifactHistory | None:
    """Return the versions of the artifact `params.name`. Without `params.app`, the app is that of its latest use."""
    where = WhereClause()
    where.add_condition("checksum = ? AND outcome = 'ok'", compute_checksum(params.user, params.session, params.name))
    where.add_condition("user_id = ? AND session_id = ?", pack_id(params.user), pack_id(params.session))
    where.add_condition("name = ?", params.name)
    where.add_condition("app = ?", params.app)
    rows = fetch_steps(db, f"operation, version, size, app FROM artifact_uses WHERE {where}", where.values)
    uses = sorted((ArtifactUse(*row) for row in rows), key=lambda use: use.time_ns)
    if not uses:
        return None
    app = uses[-1].app
    versions = build_artifact_versions(use for use in uses if use.app == app)
    return ArtifactHistory(params.name, app, params.user, params.session, versions, partial=False)


def fetch_steps(db: sqlite3.Connection, query_tail: str, values: Sequence[Any]) -> list[list[Any]]:
    """Select the turn id, span id and time, followed by `query_tail`: further columns and the FROM clause."""
    query = f"SELECT (SELECT turn_id FROM turns WHERE turns.id = turn), span_id, time_ns, {query_tail}"
    rows = fetch_rows(db, query, values)
    for row in rows:
        row[0] = None if row[0] is None else unpack_id(row[0])
    return rows


def build_step_filter(params: StepFilter, time_column: str, first: int, last: int) -> WhereClause:
    """Select the service and tool of `params`, with `time_column` from `first` through `last`."""
    where = WhereClause()
    where.add_condition(f"{time_column} BETWEEN ? AND ?", first, last)
    where.add_condition("service = ?", params.service)
    where.add_condition("tool = ?", params.tool)
    return where


def get_active_period(db: sqlite3.Connection, first_ns: int, last_ns: int, latest_step_ns: int) -> tuple[int, int]:
    """Narrow `first_ns` and `last_ns` to the time in which turns ran, so that a trend does not reflect uptime.

    An unfinished turn does not extend the period, but `latest_step_ns` does.
    """
    last_ns = min(last_ns, time.time_ns())
    query = """
        SELECT (SELECT min(start_ns) FROM turns), max(start_ns + coalesce(duration_ns * ended, 0)) FROM (
            SELECT start_ns, duration_ns, outcome NOT IN ('running', 'lost') AS ended FROM turns
            WHERE start_ns <= ? ORDER BY start_ns DESC LIMIT 1000
        )
    """
    oldest_ns, newest_ns = db.execute(query, (last_ns,)).fetchone()
    return narrow_period(first_ns, last_ns, oldest_ns, newest_ns, latest_step_ns)
