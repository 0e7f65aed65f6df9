-- Schema version 1. Every statement can be repeated. $engine_prefix is "Replicated" in a replicated database.
--
-- `spans` and `turns` are sorted by `bucket`: 256 times the minute of the start time, plus a hash of the id. A period is
-- thus a range of buckets, and `id_index` maps an id to its buckets. Of the rows with one sorting key, FINAL returns
-- the one with the highest `version`, so results never depend on merges. `arrived_at` is the server's Unix time.
-- A partition is a day, modulo 96 so that invalid start times cannot create thousands of them.

CREATE TABLE IF NOT EXISTS spans (
    bucket UInt64 MATERIALIZED intDiv(least(start_ns, 9223372036854775807), 60000000000) * 256
        + cityHash64(trace_id) % 256 CODEC(Delta, ZSTD(3)),
    trace_id FixedString(16) CODEC(ZSTD(3)),
    start_ns UInt64 CODEC(Delta, ZSTD(3)),
    time_ns Int64 ALIAS toInt64(least(start_ns, 9223372036854775807)),
    span_id FixedString(8) CODEC(NONE),
    parent_id String CODEC(ZSTD(3)),
    -- The end minus the start, modulo 2^64.
    length_ns UInt64 CODEC(T64, ZSTD(3)),
    -- A `report` is no span, but the latest live report of a turn's part, with JSON as its payload.
    kind Enum8('other' = 0, 'first_party' = 1, 'third_party' = 2, 'report' = 3) CODEC(ZSTD(3)),
    service LowCardinality(String) CODEC(ZSTD(3)),
    -- An OTLP request with only the resource and scope.
    source LowCardinality(String) CODEC(ZSTD(3)),
    -- The OTLP span without the ids and times that other columns have.
    payload String CODEC(ZSTD(3)),
    -- The id of the turn or trace that the span's scores are for.
    score_target String CODEC(ZSTD(3)),
    arrived_at UInt32 CODEC(ZSTD(3)),
    version UInt128 CODEC(ZSTD(3)),

    -- The step that the span describes. Other spans of the trace can change it, which adds a version of the row.
    turn_id String CODEC(ZSTD(3)),
    session_id String CODEC(ZSTD(3)),
    user_id String CODEC(ZSTD(3)),
    step LowCardinality(String) CODEC(ZSTD(3)),
    outcome LowCardinality(String) CODEC(ZSTD(3)),
    is_counted Bool CODEC(ZSTD(3)),
    agent LowCardinality(String) CODEC(ZSTD(3)),
    model LowCardinality(String) CODEC(ZSTD(3)),
    tool LowCardinality(String) CODEC(ZSTD(3)),
    input_tokens Nullable(UInt64) CODEC(ZSTD(3)),
    output_tokens Nullable(UInt64) CODEC(ZSTD(3)),
    -- In picodollars.
    cost Nullable(UInt64) CODEC(ZSTD(3)),
    -- The fields of an error, a permission decision or an artifact use.
    details Map(String, String) CODEC(ZSTD(3)),
    INDEX view_time fromUnixTimestamp64Nano(toInt64(least(start_ns, 9223372036854775807)), 'UTC') TYPE minmax GRANULARITY 4
)
ENGINE = ${engine_prefix}ReplacingMergeTree(version)
PARTITION BY intDiv(bucket, 256 * 1440) % 96
PRIMARY KEY bucket
ORDER BY (bucket, trace_id, start_ns, span_id)
SETTINGS index_granularity = 2048, $table_settings;

-- A turn's summary, recomputed from its spans. When its start moves to another minute, the old row is marked deleted.
CREATE TABLE IF NOT EXISTS turns (
    bucket UInt64 MATERIALIZED intDiv(start_ns, 60000000000) * 256 + cityHash64(turn_id) % 256 CODEC(Delta, ZSTD(3)),
    turn_id String CODEC(ZSTD(3)),
    start_ns Int64 CODEC(T64, ZSTD(3)),
    duration_ns Nullable(Int64) CODEC(T64, ZSTD(3)),
    -- A `running` turn is read as `lost` once `active_at` is old.
    outcome LowCardinality(String) CODEC(ZSTD(3)),
    service LowCardinality(String) CODEC(ZSTD(3)),
    agent LowCardinality(String) CODEC(ZSTD(3)),
    session_id String CODEC(ZSTD(3)),
    user_id String CODEC(ZSTD(3)),
    invocation_ids Array(String) CODEC(ZSTD(3)),
    trace_ids Array(FixedString(16)) CODEC(ZSTD(3)),
    task_ids Array(String) CODEC(ZSTD(3)),
    tools Array(LowCardinality(String)) CODEC(ZSTD(3)),
    tool_calls UInt32 CODEC(ZSTD(3)),
    tool_errors UInt32 CODEC(ZSTD(3)),
    denials UInt32 CODEC(ZSTD(3)),
    -- `models` and the next six arrays are parallel: they hold the fields of one ModelUsage for each model.
    models Array(LowCardinality(String)) CODEC(ZSTD(3)),
    model_calls Array(UInt64) CODEC(ZSTD(3)),
    input_tokens Array(UInt64) CODEC(T64, ZSTD(3)),
    output_tokens Array(UInt64) CODEC(T64, ZSTD(3)),
    costs Array(UInt64) CODEC(T64, ZSTD(3)),
    uncounted_calls Array(UInt64) CODEC(ZSTD(3)),
    unpriced_calls Array(UInt64) CODEC(ZSTD(3)),
    -- Their sums, which are several times faster to scan.
    total_model_calls UInt64 MATERIALIZED arraySum(model_calls) CODEC(T64, ZSTD(1)),
    total_input_tokens UInt64 MATERIALIZED arraySum(input_tokens) CODEC(T64, ZSTD(1)),
    total_output_tokens UInt64 MATERIALIZED arraySum(output_tokens) CODEC(T64, ZSTD(1)),
    total_costs UInt64 MATERIALIZED arraySum(costs) CODEC(T64, ZSTD(1)),
    total_uncounted_calls UInt64 MATERIALIZED arraySum(uncounted_calls) CODEC(T64, ZSTD(1)),
    total_unpriced_calls UInt64 MATERIALIZED arraySum(unpriced_calls) CODEC(T64, ZSTD(1)),
    -- JSON: a PendingSummary. Empty once the first-party root span has arrived.
    pending String CODEC(ZSTD(3)),
    -- JSON: the parts and permission requests, or empty.
    parts String CODEC(ZSTD(3)),
    pending_until_ns Int64 CODEC(ZSTD(3)),
    labels Map(LowCardinality(String), LowCardinality(String)) CODEC(ZSTD(3)),
    -- Pairs of a tool and the outcome of a call. The calls of `open_tools` are lost if the turn is.
    tool_outcomes Array(Tuple(LowCardinality(String), LowCardinality(String))) CODEC(ZSTD(3)),
    lost_tools Array(LowCardinality(String)) CODEC(ZSTD(3)),
    open_tools Array(LowCardinality(String)) CODEC(ZSTD(3)),
    cache_read_tokens UInt64 CODEC(T64, ZSTD(3)),
    findings Array(Tuple(kind LowCardinality(String), message String, span_id String)) CODEC(ZSTD(3)),
    scores Array(Tuple(name LowCardinality(String), time_ns Int64, value Float64, comment String)) CODEC(ZSTD(3)),
    -- The turn's tokens, with a space before and after each.
    search_text String CODEC(ZSTD(3)),
    -- JSON: the TurnEvidence that the findings of the session's next turn depend on. Empty if there is none.
    evidence String CODEC(ZSTD(3)),
    active_at UInt32 CODEC(ZSTD(3)),
    arrived_at UInt32 CODEC(ZSTD(3)),
    version UInt128 CODEC(ZSTD(3)),
    is_deleted UInt8 CODEC(ZSTD(3)),
    INDEX view_time fromUnixTimestamp64Nano(start_ns, 'UTC') TYPE minmax GRANULARITY 4,
    INDEX pending_requests pending_until_ns TYPE minmax GRANULARITY 1
)
ENGINE = ${engine_prefix}ReplacingMergeTree(version, is_deleted)
PARTITION BY intDiv(bucket, 256 * 1440) % 96
PRIMARY KEY bucket
ORDER BY (bucket, turn_id)
SETTINGS index_granularity = 2048, $table_settings;

-- `key` is a 40-bit hash of an id. Keys can collide, and entries outlive their rows, so a reader compares the ids.
CREATE TABLE IF NOT EXISTS id_index (
    key UInt64 CODEC(Delta, ZSTD(1)),
    bucket UInt64 CODEC(T64, LZ4),
    arrived_on Date CODEC(ZSTD(1))
)
ENGINE = ${engine_prefix}ReplacingMergeTree(arrived_on)
PARTITION BY toMonday(arrived_on)
ORDER BY (key, bucket)
SETTINGS index_granularity = 512, min_compress_block_size = 4096, ttl_only_drop_parts = 1, $table_settings;

CREATE MATERIALIZED VIEW IF NOT EXISTS index_spans TO id_index AS
SELECT DISTINCT bitShiftRight(cityHash64(id), 24) AS key, bucket, toDate(toDateTime(arrived_at)) AS arrived_on
FROM spans ARRAY JOIN [
    unhex(hex(trace_id)),
    if(kind = 'third_party', '', turn_id),
    score_target,
    if(length(score_target) = 32, unhex(score_target), '')
] AS id
WHERE id != '';

CREATE MATERIALIZED VIEW IF NOT EXISTS index_turns TO id_index AS
SELECT bitShiftRight(cityHash64(id), 24) AS key, bucket, toDate(toDateTime(arrived_at)) AS arrived_on
FROM turns ARRAY JOIN arrayConcat(
    [turn_id, session_id, user_id, if(evidence = '', '', concat(service, '/', user_id, '/', session_id))],
    invocation_ids,
    task_ids,
    arrayMap(trace_id -> unhex(hex(trace_id)), trace_ids)
) AS id
WHERE id != '' AND NOT is_deleted;

-- Values that the replicas of a server exchange. `saved_at` is ClickHouse's Unix time.
CREATE TABLE IF NOT EXISTS shared_entries (
    kind LowCardinality(String),
    key String,
    value String,
    ttl_seconds Float64,
    version UInt64,
    initial_age_seconds Float64,
    saved_at Float64 DEFAULT toFloat64(now64(3))
)
ENGINE = ${engine_prefix}ReplacingMergeTree(version)
ORDER BY (kind, key)
TTL toDateTime(toUInt32(least(saved_at + ttl_seconds, 4e9)))
SETTINGS merge_with_ttl_timeout = 600, $table_settings;

-- Digests of erased turn, trace and span ids. They have no TTL.
CREATE TABLE IF NOT EXISTS tombstones (digest FixedString(16) CODEC(NONE))
ENGINE = ${engine_prefix}MergeTree
ORDER BY digest
SETTINGS $table_settings;

-- The views are the documented interface for plain SQL. A later schema version may only add columns to them.
CREATE OR REPLACE VIEW steps AS
SELECT
    fromUnixTimestamp64Nano(toInt64(least(s.start_ns, 9223372036854775807)), 'UTC') AS started_at,
    if(s.start_ns > 0 AND s.length_ns <= $max_duration_ns, s.length_ns / 1e6, NULL) AS duration_ms,
    s.step, s.outcome, s.service, s.agent, s.model, s.tool, s.input_tokens, s.output_tokens,
    s.cost / 1e12 AS cost_usd,
    s.details['error_type'] AS error_type,
    s.turn_id, s.session_id, s.user_id,
    lower(hex(s.trace_id)) AS trace_id,
    lower(hex(s.span_id)) AS span_id,
    lower(hex(s.parent_id)) AS parent_span_id
FROM spans AS s FINAL
WHERE s.is_counted;

CREATE OR REPLACE VIEW turn_summaries AS
SELECT
    fromUnixTimestamp64Nano(t.start_ns, 'UTC') AS started_at,
    t.duration_ns / 1e6 AS duration_ms,
    if(t.outcome = 'running' AND t.active_at + $lost_after_seconds <= toUnixTimestamp(now()), 'lost', t.outcome) AS outcome,
    t.service, t.agent, t.labels, t.tool_calls, t.tool_errors,
    t.total_model_calls AS model_calls,
    if(t.total_uncounted_calls = 0, t.total_input_tokens, NULL) AS input_tokens,
    if(t.total_uncounted_calls = 0, t.total_output_tokens, NULL) AS output_tokens,
    if(t.total_unpriced_calls = 0, t.total_costs / 1e12, NULL) AS cost_usd,
    t.findings.kind AS findings,
    mapFromArrays(t.scores.name, t.scores.value) AS scores,
    t.turn_id, t.session_id, t.user_id
FROM turns AS t FINAL;
