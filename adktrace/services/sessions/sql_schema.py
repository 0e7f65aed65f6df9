"""The tables of the database session service.

An id may be any string, so `{key}` columns store hashes of ids, and the ids themselves are in `body`. A row with a
`process` column is valid only while that process is alive. `adktrace_tickets` is the queue of session lock requests.
"""

from adktrace.services.sql.migrations import Migration, Schema

_CREATE_TABLES: Migration = [
    """CREATE TABLE adktrace_sessions (
        id {serial}, session_key {key} NOT NULL UNIQUE, user_key {key} NOT NULL, body {bytes} NOT NULL)""",
    "CREATE INDEX adktrace_sessions_by_user ON adktrace_sessions (user_key, id)",
    """CREATE TABLE adktrace_events (
        session_id BIGINT NOT NULL, number BIGINT NOT NULL, body {bytes} NOT NULL,
        PRIMARY KEY (session_id, number))""",
    """CREATE TABLE adktrace_state (
        scope {key} NOT NULL, name_key {key} NOT NULL, revision BIGINT NOT NULL, body {bytes} NOT NULL,
        PRIMARY KEY (scope, name_key))""",
    "CREATE INDEX adktrace_state_by_revision ON adktrace_state (scope, revision)",
    """CREATE TABLE adktrace_tickets (
        id {serial}, session_key {key} NOT NULL, token {key} NOT NULL, process BIGINT NOT NULL)""",
    "CREATE INDEX adktrace_tickets_by_session ON adktrace_tickets (session_key)",
    """CREATE TABLE adktrace_grants (
        holder {key} NOT NULL, resource {key} NOT NULL, body {bytes} NOT NULL, PRIMARY KEY (holder, resource))""",
    """CREATE TABLE adktrace_tasks (
        id {serial}, task_key {key} NOT NULL UNIQUE, app_key {key} NOT NULL, user_key {key} NOT NULL,
        session_key {key} NOT NULL, process BIGINT NOT NULL, done BOOLEAN NOT NULL,
        cancelled BOOLEAN NOT NULL DEFAULT FALSE, reported BOOLEAN NOT NULL DEFAULT FALSE,
        body {bytes} NOT NULL)""",
    "CREATE INDEX adktrace_tasks_by_user ON adktrace_tasks (app_key, user_key)",
    "CREATE INDEX adktrace_tasks_by_session ON adktrace_tasks (session_key, reported)",
    """CREATE TABLE adktrace_prompts (
        id {serial}, prompt_key {key} NOT NULL UNIQUE, session_key {key} NOT NULL, process BIGINT NOT NULL,
        body {bytes} NOT NULL, answer {bytes})""",
    "CREATE INDEX adktrace_prompts_by_session ON adktrace_prompts (session_key)",
]

# Events in format 2 have fields, such as `turn_number`, that a reader of format 1 cannot decode.
_UPGRADE_TO_FORMAT_2: Migration = [
    "ALTER TABLE adktrace_events ADD COLUMN turn_key {key}",
    "ALTER TABLE adktrace_events ADD COLUMN journal {bytes}",
    """CREATE TABLE adktrace_requests (
        id {serial}, request_key {key} NOT NULL UNIQUE, app_key {key} NOT NULL, session_key {key} NOT NULL,
        turn_key {key} NOT NULL, body {bytes} NOT NULL, resolution {bytes})""",
    "CREATE INDEX adktrace_requests_by_app ON adktrace_requests (app_key, id)",
    "CREATE INDEX adktrace_requests_by_session ON adktrace_requests (session_key)",
    "CREATE INDEX adktrace_requests_by_turn ON adktrace_requests (turn_key)",
    # A replaced `user:` or `app:` value. It was current up to the scope's revision `replaced_after`, and only the
    # sessions up to `last_session_id` can have a turn that started with it.
    """CREATE TABLE adktrace_state_history (
        scope {key} NOT NULL, revision BIGINT NOT NULL, replaced_after BIGINT NOT NULL,
        last_session_id BIGINT NOT NULL, body {bytes} NOT NULL)""",
    "CREATE INDEX adktrace_state_history_by_scope ON adktrace_state_history (scope, replaced_after)",
    "CREATE INDEX adktrace_state_history_by_session ON adktrace_state_history (last_session_id)",
    "ALTER TABLE adktrace_tasks ADD COLUMN launch {bytes}",
    "ALTER TABLE adktrace_tasks ADD COLUMN crash_count BIGINT NOT NULL DEFAULT 0",
    "CREATE INDEX adktrace_unfinished_tasks ON adktrace_tasks (app_key, id) WHERE NOT done",
]

SESSION_SCHEMA = Schema("sessions", migrations=[_CREATE_TABLES, _UPGRADE_TO_FORMAT_2])
