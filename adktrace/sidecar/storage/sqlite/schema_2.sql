-- The changes from format 1 to format 2. Classify each new table in erasure.py.

-- Digests of erased turn, trace and span ids. Retention never deletes them. An erased span is empty in its batch.
CREATE TABLE tombstones (digest BLOB PRIMARY KEY) WITHOUT ROWID;

CREATE INDEX lost_turns ON turns (id) WHERE outcome = 'lost';

-- The start times of the calls in one batch and hour that share a tool and an outcome.
CREATE TABLE tool_calls (
    id INTEGER PRIMARY KEY,
    batch INTEGER NOT NULL,
    service TEXT NOT NULL,
    tool TEXT NOT NULL,
    outcome TEXT NOT NULL,
    last_ns INTEGER NOT NULL,
    offsets_ns TEXT NOT NULL  -- JSON: for each call, `last_ns` minus its start time
);
CREATE INDEX tool_calls_by_tool ON tool_calls (service, tool, outcome, last_ns);

ALTER TABLE tool_failures ADD COLUMN location TEXT NOT NULL DEFAULT '';
ALTER TABLE tool_failures ADD COLUMN codes TEXT NOT NULL DEFAULT '';
CREATE INDEX tool_failures_by_tool ON tool_failures (service, tool, time_ns);
CREATE INDEX tool_failures_by_group ON tool_failures (service, tool, error_type, location, codes, time_ns);

-- The traces that contain a third-party step. Times without the suffix _ns are the sidecar's Unix time in seconds.
CREATE TABLE third_party_traces (
    trace_id BLOB PRIMARY KEY,
    first_batch INTEGER NOT NULL,
    last_batch INTEGER NOT NULL,
    span_count INTEGER NOT NULL,
    read_count INTEGER NOT NULL,  -- the spans read to reconcile it on arrival
    is_stale INTEGER NOT NULL,    -- whether spans arrived after its turns were last updated
    turn_id TEXT NOT NULL,        -- the inferred turn, or else a first-party turn that contains its third-party steps
    start_ns INTEGER NOT NULL,
    updated_at REAL NOT NULL,
    pending_since REAL,           -- the first arrival after its calls were last counted
    due_at REAL                   -- when its calls are counted next, or NULL if all are counted
) WITHOUT ROWID;
CREATE INDEX third_party_traces_by_due_at ON third_party_traces (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX third_party_traces_by_last_batch ON third_party_traces (last_batch);

-- A ledger grows with its trace, so it is separate from the row above, which every batch of the trace rewrites.
CREATE TABLE trace_ledgers (
    trace_id BLOB PRIMARY KEY,
    ledger TEXT NOT NULL          -- JSON: a TraceLedger
);

ALTER TABLE turns ADD COLUMN findings TEXT;  -- JSON: a list of Finding, or NULL if there is none
ALTER TABLE turns ADD COLUMN scores TEXT;    -- JSON: a TurnScore for each name, or NULL if there is none

-- What findings are detected from. See evidence_rows.py.
CREATE TABLE turn_evidence (
    turn INTEGER NOT NULL,
    part NOT NULL,                -- the batch of first-party steps, or the trace id of third-party ones
    evidence TEXT NOT NULL,       -- JSON: a TurnEvidence
    PRIMARY KEY (turn, part)
);

-- Orders the ended turns of a session that called a model.
CREATE TABLE session_turns (
    turn INTEGER PRIMARY KEY,
    session INTEGER NOT NULL,     -- a hash of the service, the user and the session
    start_ns INTEGER NOT NULL
);
CREATE INDEX session_turns_by_start ON session_turns (session, start_ns);

-- The turns that have had a finding, or are too large to be checked on arrival.
CREATE TABLE finding_counts (
    turn INTEGER PRIMARY KEY,
    counted_kinds TEXT NOT NULL DEFAULT '',  -- separated by spaces
    due_at REAL                   -- when its other kinds are counted, or NULL if all are counted
);
CREATE INDEX finding_counts_by_due_at ON finding_counts (due_at) WHERE due_at IS NOT NULL;

-- INSERT OR REPLACE does not fire this trigger, because recursive triggers are disabled.
CREATE TRIGGER delete_finding_rows AFTER DELETE ON turns BEGIN
    DELETE FROM turn_evidence WHERE turn = old.id;
    DELETE FROM session_turns WHERE turn = old.id;
    DELETE FROM finding_counts WHERE turn = old.id;
END;

-- Each received score, in order of arrival. ReceivedScore describes the columns after `turn`.
CREATE TABLE scores (
    id INTEGER PRIMARY KEY,
    batch INTEGER NOT NULL,
    turn INTEGER,                 -- NULL until the turn arrives
    trace_id BLOB NOT NULL,
    span_id BLOB NOT NULL,
    target_id TEXT NOT NULL,
    target_span_id BLOB NOT NULL,
    has_own_trace INTEGER NOT NULL,
    is_imported INTEGER NOT NULL,
    name TEXT NOT NULL,
    time_ns INTEGER NOT NULL,
    value REAL NOT NULL,
    comment TEXT NOT NULL
);
CREATE INDEX scores_by_turn ON scores (turn) WHERE turn IS NOT NULL;
CREATE INDEX pending_scores ON scores (target_id) WHERE turn IS NULL;

-- Each distinct combination of labels that a turn has.
CREATE TABLE turn_labels (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    labels TEXT NOT NULL UNIQUE,  -- JSON: an object with sorted keys
    last_turn INTEGER NOT NULL    -- the highest turn row that has used it
);
CREATE INDEX turn_labels_by_last_turn ON turn_labels (last_turn);

ALTER TABLE turns ADD COLUMN labels_id INTEGER NOT NULL DEFAULT 0;
ALTER TABLE turns ADD COLUMN tool_outcomes TEXT;  -- JSON: pairs of a tool and an outcome, or NULL if all are "ok"
ALTER TABLE turns ADD COLUMN cache_read_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE turns ADD COLUMN document_count INTEGER NOT NULL DEFAULT 0;  -- 0 if it has no row in `turn_text`

ALTER TABLE turns ADD COLUMN parts TEXT;  -- JSON: its TurnParts and TurnRequests, or NULL if it has neither
ALTER TABLE turns ADD COLUMN pending_until_ns INTEGER;
CREATE INDEX turns_with_pending_requests ON turns (pending_until_ns) WHERE pending_until_ns IS NOT NULL;

DROP INDEX turns_by_start;
CREATE INDEX turns_by_start ON turns (start_ns);

-- See text_index.py. The text is already split into tokens.
CREATE VIRTUAL TABLE turn_text USING fts5(text, content = '', columnsize = 0, tokenize = 'ascii');
CREATE TABLE turn_documents (
    id INTEGER PRIMARY KEY,       -- the row id in `turn_text`
    tokens NOT NULL               -- text, or a Zstandard frame of it
);

-- The sizes of the documents that `turn_text` has tokens of. It has one row.
CREATE TABLE text_sizes (live_bytes INTEGER NOT NULL, deleted_bytes INTEGER NOT NULL);
INSERT INTO text_sizes VALUES (0, 0);

-- See blocks.py. A block's id is the row id of its turns, shifted by PARTITION_BITS.
CREATE TABLE turn_blocks (id INTEGER PRIMARY KEY, bounds TEXT NOT NULL);
CREATE TABLE turn_columns (block INTEGER NOT NULL, name TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (block, name));
CREATE TRIGGER delete_block_columns AFTER DELETE ON turn_blocks BEGIN
    DELETE FROM turn_columns WHERE block = old.id;
END;
CREATE TRIGGER invalidate_block_on_insert AFTER INSERT ON turns BEGIN
    DELETE FROM turn_blocks WHERE id = new.id >> 12;
END;
CREATE TRIGGER invalidate_block_on_update AFTER UPDATE ON turns BEGIN
    DELETE FROM turn_blocks WHERE id = old.id >> 12;
END;
CREATE TRIGGER invalidate_block_on_delete AFTER DELETE ON turns BEGIN
    DELETE FROM turn_blocks WHERE id = old.id >> 12;
END;
