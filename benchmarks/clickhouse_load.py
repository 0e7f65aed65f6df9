"""Fills a ClickHouse store with one day of varied turns: it ingests a sample, and the engine copies it with new ids."""

import random
import time
from itertools import batched
from math import ceil
from pathlib import Path

from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.location import ClickHouseLocation
from adktrace.sidecar.storage.clickhouse.store import ClickHouseStore
from tests.support.spans import TurnSpans, build_request

# The sample is many compression blocks long, so its copies do not make the data more compressible.
SAMPLE_SPANS = 50_000
COPIES_PER_INSERT = 20
DAY_NS = 86_400 * 10**9

_MODELS = ("gpt-4o", "gpt-4o-mini", "gpt-4.1", "o3")


def load_spans(directory: Path, min_span_count: int) -> tuple[int, dict[str, int], tuple[str, str, str]]:
    """Return the number of spans, the bytes of each table, and the turn, session and user id of an old turn."""
    rng, copy_count = random.Random(18), ceil(min_span_count / SAMPLE_SPANS)
    period_ns, spans = DAY_NS // copy_count, []
    first_ns = time.time_ns() - period_ns
    while len(spans) < SAMPLE_SPANS:
        spans += _generate_session(rng, first_ns + rng.randrange(period_ns))
    with ClickHouseStore(ClickHouseLocation.from_directory(directory)) as store:
        for chunk in batched(sorted(spans, key=lambda span: span.end_time_unix_nano), 5000, strict=False):
            store.write_request(build_request(chunk, resource={"service.version": "1.4.2"})).result()
        db = store.database
        _copy_sample(db, copy_count, period_ns)
        while db.fetch_column(t"SELECT count() FROM system.merges")[0]:
            time.sleep(1)
        query = t"SELECT table, sum(bytes_on_disk) FROM system.parts WHERE active"
        bytes_by_table = dict(db.fetch_rows(t"{query} AND table != 'schema_versions' GROUP BY table ORDER BY 2 DESC"))
        query = t"SELECT turn_id, session_id, user_id FROM turns FINAL WHERE start_ns > {first_ns - DAY_NS // 2}"
        return len(spans) * copy_count, bytes_by_table, db.fetch_rows(t"{query} LIMIT 1")[0]


def _generate_session(rng: random.Random, start_ns: int) -> list:
    user, session, agent = f"user-{rng.randrange(100_000)}", rng.randbytes(16).hex(), f"agent-{rng.randrange(12)}"
    labels = {"tenant": f"tenant-{int(rng.paretovariate(0.7)) % 500}", "prompt": f"{len(agent) * 7919:08x}"}
    model, input_tokens, spans = rng.choice(_MODELS), rng.randrange(500, 4000), []
    for _ in range(rng.choice((1, 1, 2, 3, 5, 8))):
        turn, now = TurnSpans(rng, user, session, agent, start_ns), rng.random()
        attributes = {f"adktrace.label.{key}": value for key, value in labels.items()}
        for remaining_calls in reversed(range(rng.choice((1, 2, 3, 3, 4, 6)))):
            input_tokens, end = input_tokens + rng.randrange(600), now + rng.lognormvariate(6.5, 0.6)
            response = {"gen_ai.provider.name": "openai", "gen_ai.response.id": f"resp_{rng.randbytes(8).hex()}"}
            turn.add_model_call(input_tokens, rng.randrange(500), model, attributes | response, start=now, end=end)
            now = _add_tool_call(turn, attributes, end + rng.random()) if remaining_calls else end
        turn.add_step("agent", f"invoke_agent {agent}", attributes, start=rng.random() / 10, end=now + rng.random())
        turn.add_root("error" if rng.random() < 0.02 else "ok", now + 1 + rng.random(), labels)
        spans += turn.spans
        start_ns += int((now + rng.uniform(2000, 40_000)) * 1e6)
    return spans


def _add_tool_call(turn: TurnSpans, attributes: dict[str, str], start: float) -> float:
    """Add a tool call at `start`, sometimes with a permission decision or an artifact, and return its end."""
    rng = turn.rng
    tool, end = f"tool_{rng.randrange(20)}", start + rng.lognormvariate(4, 1)
    has_failed = rng.random() < 0.03
    attributes = attributes | {"gen_ai.tool.call.id": f"call_{rng.randbytes(8).hex()}"}
    attributes |= {"error.type": "ReadTimeout"} if has_failed else {}
    span = turn.add_tool_call(tool, attributes, outcome="error" if has_failed else "ok", start=start, end=end)
    placement = {"start": start + rng.random() / 10, "end": rng.uniform(start + 0.1, end), "parent": span.span_id}
    if (choice := rng.random()) < 0.2:
        turn.add_permission("denied" if choice < 0.02 else "allowed", tool=tool, **placement)
    elif choice < 0.3:
        turn.add_artifact(**placement)
    return end + rng.random()


def _copy_sample(db: Database, copy_count: int, period_ns: int) -> None:
    def rehash_id(id):
        return t"lower(hex(sipHash128({id}, copy)))"

    shared_columns = t"""
        start_ns - copy * {period_ns} AS start_ns,
        {rehash_id(t"turn_id")} AS turn_id, {rehash_id(t"session_id")} AS session_id,
        concat('user-', toString(cityHash64(user_id, copy) % 100000)) AS user_id
    """
    span_columns = t"""
        sipHash128(trace_id, copy) AS trace_id, toFixedString(left(sipHash128(hex(span_id), copy), 8), 8) AS span_id,
        if(parent_id = '', '', left(sipHash128(hex(parent_id), copy), 8)) AS parent_id
    """
    turn_columns = t"""
        arrayMap(id -> sipHash128(id, copy), trace_ids) AS trace_ids,
        arrayMap(id -> {rehash_id(t"id")}, invocation_ids) AS invocation_ids
    """
    for table, columns in ((t"spans", span_columns), (t"turns", turn_columns)):
        db.execute_statement(t"CREATE TABLE sample ENGINE = Memory AS SELECT * FROM {table} FINAL")
        for copies in batched(range(copy_count - 1, 0, -1), COPIES_PER_INSERT, strict=False):
            db.execute_statement(t"""
                INSERT INTO {table} SELECT * EXCEPT copy REPLACE ({shared_columns}, {columns})
                FROM (SELECT *, arrayJoin({list(copies):Array(Int64)}) AS copy FROM sample)
            """)
        db.execute_statement(t"DROP TABLE sample")
