"""Migrations, the TTL, the statements for a cluster, and the documented views."""

import re
import time
from pathlib import Path
from string.templatelib import Template

import pytest

from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.storage.clickhouse import migrations
from adktrace.sidecar.storage.clickhouse.sql import bind_parameters
from adktrace.sidecar.storage.queries import PermissionQuery, TurnQuery
from tests.storage.helpers import find_turn, write_spans
from tests.support.spans import TurnSpans


def test_migration_can_be_interrupted_and_a_newer_schema_is_refused(open_replica, store, monkeypatch, rng):
    turn = TurnSpans(rng).add_typical_steps()
    write_spans(store, turn.spans)
    released, script = migrations.MIGRATIONS, "ALTER TABLE turns ADD COLUMN IF NOT EXISTS extra UInt8;"
    monkeypatch.setattr(migrations, "MIGRATIONS", (*released, f"{released[0]} {script} invalid"))
    with pytest.raises(StartupError, match="UNKNOWN_IDENTIFIER"):
        open_replica()
    monkeypatch.setattr(migrations, "MIGRATIONS", (*released, f"{released[0]} {script}"))
    assert find_turn(open_replica(), turn.turn_id).tool_calls == 2
    monkeypatch.setattr(migrations, "MIGRATIONS", released)
    with pytest.raises(StartupError, match=f"has schema version {len(released) + 1}"):
        open_replica()


def test_ttl_follows_the_retention_and_deletes_rows(open_replica, rng):
    old_store = open_replica(retention_seconds=1000 * 86_400, clock=lambda: time.time() - 40 * 86_400)
    write_spans(old_store, TurnSpans(rng, "old").add_typical_steps().spans)
    store = open_replica(retention_seconds=86_400)
    write_spans(store, TurnSpans(rng, "new").add_typical_steps().spans)
    for table in (t"spans", t"turns", t"id_index"):
        store.database.execute_statement(t"OPTIMIZE TABLE {table} FINAL")
    query = t"SELECT user_id FROM spans UNION DISTINCT SELECT user_id FROM turns"
    assert store.database.fetch_column(query) == ["new"]
    assert store.database.fetch_column(t"SELECT count() FROM id_index WHERE arrived_on < today() - 2") == [0]


def test_start_times_on_many_days_create_a_bounded_number_of_partitions(store, rng):
    spans = [TurnSpans(rng, start_ns=day * 86_400 * 10**9).add_plain_span("GET /") for day in range(1, 500)]
    assert write_spans(store, spans).accepted == len(spans)
    assert store.database.fetch_column(t"SELECT uniqExact(_partition_id) FROM spans") == [96]


def test_late_span_of_a_partly_expired_turn_leaves_one_summary(open_replica, clock, rng):
    store, turn = open_replica(retention_seconds=100, clock=clock), TurnSpans(rng)
    for span in (turn.add_root(), *(turn.add_tool_call(start=start, end=start + 1) for start in (1e5, 2e5))):
        write_spans(store, [span])
        clock.now += 60
    assert [listed.tool_calls for listed in store.list_turns(TurnQuery()).turns] == [2]


def test_decisions_with_equal_times_are_each_listed_once(store, rng):
    turn = TurnSpans(rng)
    expected_ids = sorted(turn.add_permission().span_id.hex() for _ in range(120))
    write_spans(store, turn.spans)
    pages = [store.list_permission_decisions(PermissionQuery(limit=25))]
    while pages[-1].next:
        pages.append(store.list_permission_decisions(PermissionQuery(limit=25, cursor=pages[-1].next)))
    assert sorted(decision.span_id for page in pages for decision in page.decisions) == expected_ids


def test_statements_for_a_cluster_parse_and_replicate_every_table(store):
    statements = [
        statement for script in migrations.MIGRATIONS for statement in migrations.list_statements(script, True)
    ]
    statements.append(bind_parameters(migrations.build_create_database("adktrace", "main"))[0])
    formatted = [store.database.fetch_column(t"SELECT formatQuerySingleLine({text})")[0] for text in statements]
    engines = re.findall(r"ENGINE = (\w+)", " ".join(formatted))
    assert len(engines) >= 5
    assert all(engine.startswith("Replicated") for engine in engines)


def test_queries_in_the_manual_return_the_totals(store, rng):
    turn = TurnSpans(rng)
    turn.add_model_call(1000, 100)
    turn.add_tool_call("refund", {"error.type": "Timeout"}, outcome="error")
    turn.add_plain_span("GET /")
    turn.add_root(labels={"tenant": "acme"})
    for _ in range(2):
        write_spans(store, turn.spans)
    manual = (Path(__file__).parents[3] / "docs/clickhouse.md").read_text()
    queries = re.findall(r"```sql\n(SELECT.*?)```", manual, re.DOTALL)
    results = [store.database.fetch_rows(Template(query)) for query in queries]
    assert results == [[("refund", "Timeout", 1)], [("acme", 1, pytest.approx(0.0035))]]
    for view in ("steps", "turn_summaries"):
        columns = t"SELECT name FROM system.columns WHERE database = currentDatabase() AND table = {view}"
        assert [name for name in store.database.fetch_column(columns) if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("view", [t"steps", t"turn_summaries"], ids=["steps", "turn_summaries"])
def test_time_filter_on_a_view_skips_older_rows(store, rng, view):
    old_turn = TurnSpans(rng, start_ns=time.time_ns() - 5 * 86_400 * 10**9)
    write_spans(store, [old_turn.add_root(), TurnSpans(rng).add_root()])
    query = t"SELECT count() FROM {view} WHERE started_at > now() - INTERVAL 1 DAY"
    assert store.database.fetch_column(query) == [1]
    assert [row[2:4] for row in store.database.fetch_rows(t"EXPLAIN ESTIMATE {query}")] == [(1, 1)]
