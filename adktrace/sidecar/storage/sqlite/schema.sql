-- Format 1, which is released. Do not change these statements: append a migration in migrations.py.
-- Columns that end in _ns come from spans. `arrived` and `heard` (last update) are the sidecar's Unix time in seconds.

-- Spans, as compressed OTLP requests. The id is the number of spans ever stored up to and including this batch, so the
-- difference of two positions is a number of spans.
CREATE TABLE batches (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    spans INTEGER NOT NULL,
    arrived REAL NOT NULL,
    last_turn INTEGER NOT NULL,  -- the highest turn row when the batch was stored
    foreign_facts BLOB,          -- the step records of third-party spans, parsed before their content was removed
    request BLOB NOT NULL
);

-- Segments: the spans of one trace and turn in one batch. They locate a turn's spans and detect duplicates.
CREATE TABLE pieces (
    id INTEGER PRIMARY KEY,
    batch INTEGER NOT NULL,
    trace_id BLOB NOT NULL,
    turn INTEGER,                -- NULL for spans that belong to no turn
    span_ids BLOB NOT NULL,      -- 8 bytes each
    indexed INTEGER NOT NULL DEFAULT 0  -- whether they are also in `long_traces`
);
CREATE INDEX pieces_by_trace ON pieces (trace_id, indexed);

-- The trace id and span id of each older span of a trace that has many segments.
CREATE TABLE long_traces (key BLOB PRIMARY KEY) WITHOUT ROWID;

-- Label sets that many turns share. Filters select label sets first, which keeps the index of turns narrow.
CREATE TABLE shapes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    service TEXT NOT NULL,
    agent TEXT NOT NULL,
    tools TEXT NOT NULL,         -- sorted JSON lists, one name per line
    models TEXT NOT NULL,
    heard INTEGER NOT NULL,
    last_turn INTEGER NOT NULL,  -- the highest turn row that has used it
    UNIQUE (service, agent, tools, models)
);
CREATE INDEX shapes_by_last_turn ON shapes (last_turn);

-- Columns without a type hold ids, packed by `pack_id`.
CREATE TABLE turns (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    turn_id NOT NULL UNIQUE,
    start_ns INTEGER NOT NULL,
    duration_ns INTEGER,
    outcome TEXT NOT NULL,       -- a step's outcome, "running" or "lost"
    shape INTEGER NOT NULL,
    session_id NOT NULL,
    user_id NOT NULL,
    invocation_ids NOT NULL,
    trace_ids BLOB NOT NULL,     -- 16 bytes each
    tool_calls INTEGER NOT NULL,
    tool_errors INTEGER NOT NULL,
    denials INTEGER NOT NULL,
    usage TEXT NOT NULL,         -- JSON: one ModelUsage for each of the label set's models
    draft TEXT,                  -- JSON: a PendingSummary, or NULL once the first-party root span has arrived
    due INTEGER,                 -- the idle deadline, at which the turn is counted or marked as lost
    heard INTEGER NOT NULL,
    last_batch INTEGER NOT NULL
);
CREATE INDEX turns_by_start ON turns (start_ns, id, shape, outcome, duration_ns);
CREATE INDEX turns_by_due ON turns (due) WHERE due IS NOT NULL;

-- Finds turns by the checksum of an invocation, task, session or user id. `era` partitions the turn rows into ranges:
-- writes touch only the newest pages, and a search probes each partition once.
CREATE TABLE lookups (
    era INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    turn INTEGER NOT NULL,
    PRIMARY KEY (era, checksum, turn)
) WITHOUT ROWID;

-- The next three tables list single steps across turns, in order of arrival. `turn` is NULL outside any turn.
CREATE TABLE tool_failures (
    id INTEGER PRIMARY KEY,
    batch INTEGER NOT NULL,
    turn INTEGER,
    span_id BLOB NOT NULL,
    time_ns INTEGER NOT NULL,
    service TEXT NOT NULL,
    tool TEXT NOT NULL,
    error_type TEXT NOT NULL,
    message TEXT NOT NULL
);

CREATE TABLE permissions (
    id INTEGER PRIMARY KEY,
    batch INTEGER NOT NULL,
    turn INTEGER,
    span_id BLOB NOT NULL,
    time_ns INTEGER NOT NULL,
    service TEXT NOT NULL,
    tool TEXT NOT NULL,
    decision TEXT NOT NULL,
    decided_by TEXT NOT NULL,
    approver TEXT NOT NULL,
    rule TEXT NOT NULL,
    resource_kind TEXT NOT NULL,
    resource TEXT NOT NULL,
    mode TEXT NOT NULL,
    reason TEXT NOT NULL,
    wait_ns INTEGER
);
CREATE INDEX denials_by_time ON permissions (time_ns, tool) WHERE decision = 'denied';

CREATE TABLE artifact_uses (
    id INTEGER PRIMARY KEY,
    batch INTEGER NOT NULL,
    turn INTEGER,
    span_id BLOB NOT NULL,
    time_ns INTEGER NOT NULL,
    service TEXT NOT NULL,
    checksum INTEGER NOT NULL,   -- of the user, the session and the name
    app TEXT NOT NULL,
    user_id NOT NULL,
    session_id NOT NULL,         -- the owning session; empty in the user scope
    name TEXT NOT NULL,
    operation TEXT NOT NULL,
    outcome TEXT NOT NULL,
    version INTEGER,
    size INTEGER
);
CREATE INDEX artifact_uses_by_artifact ON artifact_uses (checksum);

-- Permission spans that do not name their tool. Their waits are subtracted from the tool's duration when its span arrives.
CREATE TABLE permission_waits (
    id INTEGER PRIMARY KEY,
    batch INTEGER NOT NULL,
    parent BLOB NOT NULL,        -- its trace id and span id
    start_ns INTEGER NOT NULL,
    wait_ns INTEGER NOT NULL
);
CREATE INDEX permission_waits_by_parent ON permission_waits (parent);

CREATE TABLE tool_hours (
    hour INTEGER NOT NULL,       -- hours since the epoch, by the spans' start
    service TEXT NOT NULL,
    tool TEXT NOT NULL,
    outcome TEXT NOT NULL,
    calls INTEGER NOT NULL,
    heard INTEGER NOT NULL,
    PRIMARY KEY (hour, service, tool, outcome)
) WITHOUT ROWID;
CREATE INDEX tool_hours_by_heard ON tool_hours (heard);

-- The cumulative series of /metrics. Retention never deletes them.
CREATE TABLE series (
    name TEXT PRIMARY KEY,       -- JSON: the metric, its label values, and whether it is evicted
    state TEXT NOT NULL
);

-- The position of the last span processed for each destination.
CREATE TABLE cursors (
    destination TEXT PRIMARY KEY,
    position INTEGER NOT NULL
);

-- Sampled traces, so that their later spans are forwarded too and their earlier spans are backfilled only once.
CREATE TABLE kept_traces (
    trace_id BLOB NOT NULL,
    destination TEXT NOT NULL,
    position INTEGER NOT NULL,   -- the cursor when the trace was last seen
    PRIMARY KEY (trace_id, destination)
) WITHOUT ROWID;
CREATE INDEX kept_traces_by_position ON kept_traces (position);

-- Written and emptied to test whether a full disk accepts writes again.
CREATE TABLE probe (filler BLOB);
