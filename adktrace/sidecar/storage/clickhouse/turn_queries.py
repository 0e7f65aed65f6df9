"""Fetches turn lists, sessions and filter values."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from string.templatelib import Template

from adktrace.otlp.span import MAX_TIME_NS
from adktrace.semconv.values import NANOSECONDS_PER_SECOND
from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.sql import MINUTE_NS, match_all, match_ids
from adktrace.sidecar.storage.clickhouse.totals import sum_usage_by_model
from adktrace.sidecar.storage.clickhouse.turn_filters import match_turns
from adktrace.sidecar.storage.clickhouse.turn_lookup import list_turn_spans, load_row_set
from adktrace.sidecar.storage.clickhouse.turn_rows import TURN_ORDER, fetch_keyed_turns, fetch_turns, select_turns
from adktrace.sidecar.storage.queries import SessionKey, SessionQuery, TurnQuery
from adktrace.sidecar.storage.results.steps import StateWrites
from adktrace.sidecar.storage.results.turns import Names, Session, TurnList
from adktrace.sidecar.storage.turn_reports import MAX_STATE_TURNS, build_session, collect_state_writes, to_turn_summary
from adktrace.sidecar.storage.turn_summary import MAX_INT64, ModelUsage

_MAX_FILTER_VALUES = 200
_MIN_FILTER_VALUE_TURNS = 100_000
_WINDOW_MINUTES = (5, 120, 2880)
_SORT_VALUES = {
    None: t"start_ns",
    "duration": t"ifNull(duration_ns, 0)",
    "cost": t"toInt64(least(total_costs, {MAX_INT64:UInt64}))",
    "tokens": t"toInt64(total_input_tokens + total_output_tokens)",
}


def list_turns(db: Database, params: TurnQuery) -> TurnList:
    """Return one page of the turns that match `params`."""
    value, count = _SORT_VALUES[params.sort], params.limit + 1
    last_value, last_order = map(int, params.cursor.split("-")) if params.cursor else (MAX_TIME_NS, 0)
    is_after_cursor = t"({value}, {TURN_ORDER}) < ({last_value}, {last_order})" if params.cursor else t"1"
    is_windowed = not (params.sort or params.session)
    windows = _list_windows(db, min(last_value, params.get_bounds_ns()[1])) if is_windowed else [(0, MAX_TIME_NS)]
    # Only the columns of the filter are scanned, and the others are read from the buckets that were found.
    buckets: list[int] = []
    for window in windows:
        matches = select_turns(db, t"{match_turns(db, params, window)} AND {is_after_cursor}")
        order = t"{value} DESC, {TURN_ORDER} DESC" if params.sort else t"start_ns DESC"
        buckets += db.fetch_column(t"SELECT bucket {matches} ORDER BY {order} LIMIT {count - len(buckets)} WITH TIES")
        if len(buckets) >= count:
            break
    if not buckets:
        return TurnList([], None)
    condition = t"bucket IN {list(set(buckets)):Array(UInt64)} AND {match_turns(db, params)} AND {is_after_cursor}"
    rows = fetch_keyed_turns(
        db, t"({value}, {TURN_ORDER})", condition, t"ORDER BY {value} DESC, {TURN_ORDER} DESC LIMIT {count}"
    )
    cursor = "-".join(map(str, rows[-2][0])) if len(rows) == count else None
    return TurnList([to_turn_summary(turn) for _, turn in rows[: params.limit]], cursor)


def get_session(db: Database, params: SessionQuery) -> Session | None:
    """Return one page of the session `params.session`, or None if it has no turn."""
    condition, order = _match_session(params), t"ORDER BY start_ns, {TURN_ORDER}"
    page = fetch_turns(db, condition, t"{order} LIMIT {params.limit} OFFSET {params.after}")
    if not params.after and len(page) < params.limit:
        turn_count, preceding_usage, usage = len(page), {}, defaultdict[str, ModelUsage](ModelUsage)
        for model, model_usage in (item for turn in page for item in turn.usage.items()):
            usage[model] += model_usage
    else:
        turns = select_turns(db, condition)
        [turn_count] = db.fetch_column(t"SELECT count() {turns}")
        preceding_usage = sum_usage_by_model(db, t"{turns} {order} LIMIT {params.after}")
        usage = defaultdict(ModelUsage, sum_usage_by_model(db, turns))
    if not turn_count:
        return None
    return build_session(params, page, turn_count=turn_count, preceding_usage=preceding_usage, session_usage=usage)


def get_state_writes(db: Database, params: SessionKey) -> StateWrites:
    """Return the state writes of the newest turns of `params.session`."""
    clauses = t"ORDER BY start_ns DESC, {TURN_ORDER} DESC LIMIT {MAX_STATE_TURNS + 1}"
    newest_first = fetch_turns(db, _match_session(params), clauses)
    turns = newest_first[:MAX_STATE_TURNS][::-1]
    list_spans = partial(list_turn_spans, load_row_set(db, turns))
    return collect_state_writes(turns, list_spans, has_older_turns=len(newest_first) > MAX_STATE_TURNS)


def get_filter_values(db: Database) -> Names:
    """Return the services, agents, tools, models and labels of the most recent turns."""
    recent_turns = select_turns(db, match_recent_rows(db, t"turns", _MIN_FILTER_VALUE_TURNS))
    rows = db.fetch_rows(t"""
        SELECT DISTINCT item.1, item.2, item.3 FROM (
            SELECT arrayJoin(arrayConcat(
                [(0, '', service), (1, '', agent)],
                arrayMap(name -> (2, '', name), tools),
                arrayMap(name -> (3, '', name), models),
                arrayMap((key, value) -> (4, key, value), mapKeys(labels), mapValues(labels))
            )) AS item {recent_turns}
        ) WHERE item.3 != '' ORDER BY 1, 2, 3 LIMIT {_MAX_FILTER_VALUES} BY item.1, item.2
    """)
    services, agents, tools, models = ([name for kind, _, name in rows if kind == index] for index in range(4))
    labels: defaultdict[str, list[str]] = defaultdict(list)
    for _, key, value in rows:
        if key and (key in labels or len(labels) < _MAX_FILTER_VALUES):
            labels[key].append(value)
    return Names(services, agents, tools, models, dict(labels))


def match_recent_rows(db: Database, table: Template, min_count: int) -> Template:
    """Return a condition for the newest buckets of `table`, which have `min_count` rows if the table has."""
    query = t"SELECT bucket FROM {table} ORDER BY bucket DESC LIMIT 1 OFFSET {min_count}"
    return t"bucket >= {next(iter(db.fetch_column(query)), 0)}"


def _list_windows(db: Database, last_ns: int) -> Iterator[tuple[int, int]]:
    """Yield growing periods that end at `last_ns`, newest first, so that a first page does not scan every turn."""
    anchor_ns = min(last_ns, int(db.options.clock() * NANOSECONDS_PER_SECOND))
    for minutes in _WINDOW_MINUTES:
        if (first_ns := anchor_ns - minutes * MINUTE_NS) > 0:
            yield first_ns, last_ns
            last_ns = first_ns - 1
    yield 0, last_ns


def _match_session(params: SessionKey) -> Template:
    user_id = "" if params.anonymous else params.user
    conditions = [t"session_id = {params.session}", t"user_id = {user_id}", t"service = {params.service}"]
    return match_all([match_ids([params.session]), *conditions])
