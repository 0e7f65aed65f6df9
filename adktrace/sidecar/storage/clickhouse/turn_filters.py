"""Translates a turn filter into a condition on `turns`."""

import operator
from collections.abc import Iterator
from string.templatelib import Template

from adktrace.otlp.span import MAX_TIME_NS
from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.sql import match_all, match_ids, match_minutes
from adktrace.sidecar.storage.clickhouse.turn_rows import select_outcome
from adktrace.sidecar.storage.filter_syntax import parse_score_filter, split_label_filter
from adktrace.sidecar.storage.queries import TurnFilter
from adktrace.sidecar.storage.text_search import parse_search_query

_OPERATORS: dict[object, Template] = {
    operator.lt: t"<",
    operator.le: t"<=",
    operator.eq: t"=",
    operator.ge: t">=",
    operator.gt: t">",
}


def match_turns(db: Database, params: TurnFilter, window: tuple[int, int] = (0, MAX_TIME_NS)) -> Template:
    """Return the condition for the turns that match `params` and start in `window`, whose bounds are inclusive."""
    first_ns, last_ns = params.get_bounds_ns()
    first_ns, last_ns = max(first_ns, window[0]), min(last_ns, window[1])
    minutes, id = match_minutes(first_ns, last_ns), params.session or params.user
    min_duration_ns = round(params.min_duration_ms * 1e6) if params.min_duration_ms else None
    return match_all(
        [
            match_ids([id], minutes) if id else minutes,
            t"start_ns BETWEEN {first_ns} AND {last_ns}",
            t"service = {params.service}",
            t"agent = {params.agent}",
            t"user_id = {params.user}",
            t"session_id = {params.session}",
            t"has(tools, {params.tool})",
            t"has(models, {params.model})",
            t"{select_outcome(db)} = {params.outcome}",
            t"duration_ns >= {min_duration_ns}",
            t"has(findings.kind, {params.finding})",
            _match_tool_outcome(db, params),
            *(t"labels[{key}] = {value}" for key, value in map(split_label_filter, params.label)),
            *(
                t"arrayExists((n, v) -> n = {name} AND v {_OPERATORS[compare]} {value}, scores.name, scores.value)"
                for name, compare, value in map(parse_score_filter, params.score)
            ),
            *(_match_text(params.q) if params.q else ()),
        ]
    )


def _match_tool_outcome(db: Database, params: TurnFilter) -> Template:
    if params.tool_outcome is None:
        return t"1"
    is_call = match_all([t"pair.1 = {params.tool}", t"pair.2 = {params.tool_outcome}"])
    condition = t"arrayExists(pair -> {is_call}, tool_outcomes)"
    if params.tool_outcome != "lost":
        return condition
    is_lost, is_open = (
        t"has({tools}, {params.tool})" if params.tool else t"notEmpty({tools})"
        for tools in (t"lost_tools", t"open_tools")
    )
    return t"{condition} OR {is_lost} OR {is_open} AND {select_outcome(db)} = 'lost'"


def _match_text(query: str) -> Iterator[Template]:
    for term in parse_search_query(query):
        pattern = f" {term.tokens}{'' if term.is_prefix else ' '}"
        yield t"position(search_text, {pattern}) > 0" if term.tokens else t"0"
