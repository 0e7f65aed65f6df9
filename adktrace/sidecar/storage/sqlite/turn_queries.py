"""Fetches turn lists, overviews, sessions and filter values."""

import sqlite3
from collections import defaultdict
from functools import partial

import orjson

from adktrace.sidecar.storage.queries import (
    OverviewQuery,
    SessionKey,
    SessionQuery,
    TurnQuery,
    TurnsPageQuery,
)
from adktrace.sidecar.storage.results.steps import StateWrites
from adktrace.sidecar.storage.results.turns import Names, Overview, Session, TurnList
from adktrace.sidecar.storage.sqlite.ids import compute_checksum, pack_id
from adktrace.sidecar.storage.sqlite.label_rows import find_recent_label_ids, load_values_by_key
from adktrace.sidecar.storage.sqlite.selection import TurnSelection
from adktrace.sidecar.storage.sqlite.sql import JSON_LIST, WhereClause, fetch_rows, fetch_value, to_json_list
from adktrace.sidecar.storage.sqlite.totals import compute_overview
from adktrace.sidecar.storage.sqlite.turn_lookup import ROWS_WITH_CHECKSUM, load_turn_spans
from adktrace.sidecar.storage.sqlite.turn_rows import load_turns_by_row
from adktrace.sidecar.storage.turn_reports import (
    MAX_STATE_TURNS,
    build_session,
    collect_state_writes,
    to_turn_summary,
)
from adktrace.sidecar.storage.turn_summary import ModelUsage

MAX_LABEL_SETS = 2000
MAX_FILTER_VALUES = 200

_USAGE_SUMS = ", ".join(f"CAST(total(json_extract(value, '$[{index}]')) AS INTEGER)" for index in range(6))


def list_turns(db: sqlite3.Connection, params: TurnQuery) -> TurnList:
    """Return one page of the turns that match `params`."""
    return _load_page(db, TurnSelection(db, params), params)


def get_overview(db: sqlite3.Connection, params: OverviewQuery) -> Overview:
    """Return the totals for `params`."""
    selection = TurnSelection(db, params)
    selection.exclude_replays()
    return compute_overview(db, selection)


def get_overview_and_page(db: sqlite3.Connection, params: TurnsPageQuery) -> tuple[Overview, TurnList]:
    """Return the totals and one page."""
    selection = TurnSelection(db, params)
    page = _load_page(db, selection, params)
    selection.exclude_replays()
    return compute_overview(db, selection), page


def get_session(db: sqlite3.Connection, params: SessionQuery) -> Session | None:
    """Return one page of the session `params.session`, or None if it has no turn."""
    row_ids = _fetch_session_row_ids(db, params)[::-1]
    if not row_ids:
        return None
    return build_session(
        params,
        load_turns_by_row(db, row_ids[params.after : params.after + params.limit]),
        turn_count=len(row_ids),
        preceding_usage=_sum_usage_by_model(db, row_ids[: params.after]),
        session_usage=_sum_usage_by_model(db, row_ids),
    )


def get_state_writes(db: sqlite3.Connection, params: SessionKey) -> StateWrites:
    """Return the state writes of the newest turns of `params.session`."""
    row_ids = _fetch_session_row_ids(db, params)
    turns = load_turns_by_row(db, row_ids[:MAX_STATE_TURNS])
    return collect_state_writes(turns, partial(load_turn_spans, db), has_older_turns=len(row_ids) > MAX_STATE_TURNS)


def get_filter_values(db: sqlite3.Connection) -> Names:
    """Return the services, agents, tools, models and labels of recent turns."""
    query = f"""
        SELECT json_group_array(json_array(json_array(service), json_array(agent), json(tools), json(models)))
        FROM (SELECT * FROM shapes ORDER BY heard DESC LIMIT {MAX_LABEL_SETS})
    """
    label_sets = orjson.loads(fetch_value(db, query))
    columns = ({name for labels in label_sets for name in labels[index] if name} for index in range(4))
    services, agents, tools, models = (sorted(names)[:MAX_FILTER_VALUES] for names in columns)
    values_by_key = load_values_by_key(db, find_recent_label_ids(db))
    keys = sorted(values_by_key)[:MAX_FILTER_VALUES]
    return Names(services, agents, tools, models, {key: sorted(values_by_key[key])[:MAX_FILTER_VALUES] for key in keys})


def _load_page(db: sqlite3.Connection, selection: TurnSelection, params: TurnQuery) -> TurnList:
    value, _, row_id = (params.cursor or "").partition("-")
    keys = selection.find_largest(params.limit + 1, params.sort, (int(value), int(row_id)) if value else None)
    row_ids = [row_id for _, row_id in keys[: params.limit]]
    turns = {turn.row_id: turn for turn in load_turns_by_row(db, row_ids)}
    cursor = "-".join(map(str, keys[-2])) if len(keys) > params.limit else None
    return TurnList([to_turn_summary(turns[row_id]) for row_id in row_ids], cursor)


def _fetch_session_row_ids(db: sqlite3.Connection, params: SessionKey) -> list[int]:
    """Return the row ids of the session's turns, newest first."""
    where = WhereClause()
    where.add_condition(f"id IN ({ROWS_WITH_CHECKSUM})", compute_checksum(params.session))
    where.add_condition("session_id = ?", pack_id(params.session))
    where.add_condition("user_id = ?", "" if params.anonymous else params.user and pack_id(params.user))
    where.add_condition("shape IN (SELECT id FROM shapes WHERE service = ?)", params.service)
    query = f"SELECT json_group_array(json_array(start_ns, id)) FROM turns WHERE {where}"
    return [row_id for _, row_id in sorted(orjson.loads(fetch_value(db, query, *where.values)), reverse=True)]


def _sum_usage_by_model(db: sqlite3.Connection, row_ids: list[int]) -> dict[str, ModelUsage]:
    query = f"""
        SELECT (SELECT models FROM shapes WHERE shapes.id = shape), key, {_USAGE_SUMS}
        FROM turns CROSS JOIN json_each(usage) WHERE turns.id IN {JSON_LIST} GROUP BY shape, key
    """
    usage: defaultdict[str, ModelUsage] = defaultdict(ModelUsage)
    for models, index, *sums in fetch_rows(db, query, [to_json_list(row_ids)]):
        usage[orjson.loads(models)[index]] += ModelUsage(*sums)
    return usage
