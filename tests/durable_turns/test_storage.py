"""What the journal stores, and what that costs."""

import asyncio
from compression import zstd

import pytest

from adktrace import Compaction, Content, ModelError, Part, RetryPolicy, SessionKey, ToolContext
from adktrace.runtime.llm.request_records import MAX_STORED_MESSAGES, compute_digest, rebuild_messages
from adktrace.services.sessions.sql_session import LockedDatabaseSession
from adktrace.services.sql.backend import SqlExecutor
from adktrace.testing import fail, say
from tests.durable_turns.helpers import LOOK_UP, REFUND, Shop, approve_and_resume, create_runner
from tests.runtime.helpers import create_agent
from tests.services.helpers import execute_sql

KEY = SessionKey("app", "u", "s")


def list_values(journal, kind):
    return [value for entry_kind, _, value in journal.entries if entry_kind == kind]


def read_journal_bytes(url):
    bodies = [row[0] for row in execute_sql(url, "SELECT journal FROM adktrace_events WHERE journal IS NOT NULL")]
    return b"".join(body if body.startswith(b"[") else zstd.decompress(body) for body in bodies)


async def test_journal_adds_no_commit(url, create_service, monkeypatch):
    statements, execute_statement = [], SqlExecutor.execute_statement

    async def record_statement(sql, statement, /, **params):
        statements.append(statement.split()[0])
        return await execute_statement(sql, statement, **params)

    async def count_commits(session_id):
        shop = Shop()
        worker = shop.create_agent(REFUND, name="worker")
        agent = shop.create_agent(LOOK_UP, [REFUND, REFUND], ("worker", {"request": "go"}), tools=[worker])
        statements.clear()
        await create_runner(agent, sessions, ask=()).run_turn(session_id=session_id)
        commit_count, is_in_transaction = 0, False
        for verb in statements:
            is_in_transaction = verb == "BEGIN" or (is_in_transaction and verb != "COMMIT")
            commit_count += not is_in_transaction
        return commit_count

    sessions = create_service(url)
    await sessions.get(KEY)
    monkeypatch.setattr(SqlExecutor, "execute_statement", record_statement)
    monkeypatch.setattr("adktrace.runtime.journal.CHECKPOINT_DELAY_SECONDS", 600)  # A loaded machine may stall a call.
    with_journal = await count_commits("with")
    monkeypatch.delattr(LockedDatabaseSession, "start_journal")
    assert with_journal == await count_commits("without") == 1 + 8 + 1, "the lock, 8 events and the release"


async def test_journal_repeats_no_event_and_stores_no_temporary_value(url, create_service):
    def fetch_page(ctx: ToolContext):
        ctx.state["page"], ctx.state["temp:token"] = "state text " * 20, "temporary value"
        return "result text " * 20

    agent = Shop().create_agent(
        ("fetch_page", {}), REFUND, tools=[fetch_page], reply="reply text", instruction="rule " * 20
    )
    runner = create_runner(agent, create_service(url))
    await runner.run_turn("message text", state={"temp:key": "temporary value"})
    await approve_and_resume(runner)
    stored = read_journal_bytes(url)
    assert [text for text in ("state", "result", "reply", "message") if f"{text} text".encode() in stored] == []
    assert (b"temporary value" in stored, stored.count(b"rule " * 20)) == (False, 2)
    assert execute_sql(url, "SELECT * FROM adktrace_requests") == []


async def test_journal_size_is_independent_of_history_length(url, create_service):
    def rewrite_messages(ctx, request):
        request.contents = [Content(content.role, [Part(content.text.upper())]) for content in request.contents]

    agent = create_agent("a", say("hello"), repeat=True, before_model_callback=rewrite_messages)
    runner, sizes = create_runner(agent, create_service(url)), []
    for _ in range(3):
        for _ in range(8):
            result = await runner.run_turn()
        sizes.append(len(read_journal_bytes(url)))
    assert sizes[2] - sizes[1] < 1.05 * (sizes[1] - sizes[0])

    journal = await runner.session_service.journals.read_journal(KEY, result.turn_id)
    [attempt], contents = list_values(journal, "model"), agent.model.requests[-1].contents
    expected = [compute_digest(contents[:-MAX_STORED_MESSAGES]), *contents[-MAX_STORED_MESSAGES:]]
    assert rebuild_messages(attempt.request, journal.events[:-2], journal.events[-2:]) == expected


async def test_requests_of_a_resumed_turn_can_be_rebuilt(sessions):
    def add_reminder(ctx, request):
        request.contents = [*request.contents, Content("user", [Part("reminder")])]

    agent = Shop().create_agent(LOOK_UP, REFUND, before_model_callback=add_reminder, compaction=Compaction())
    runner = create_runner(agent, sessions)
    await runner.run_turn()
    result = await approve_and_resume(runner)
    journal = await sessions.journals.read_journal(KEY, result.turn_id)
    rebuilt = [rebuild_messages(attempt.request, (), journal.events) for attempt in list_values(journal, "model")]
    assert rebuilt == [request.contents for request in agent.model.requests]


async def test_failed_turn_has_its_attempts_and_its_initial_state(sessions, peer):
    error = ModelError("down", retryable=True, status=503)
    agent = create_agent("a", say("ok"), fail(error), fail(error), retry=RetryPolicy(2, initial_delay=0))
    runner = create_runner(agent, sessions)
    await runner.run_turn(state={"app:plan": 1, "user:plan": 1, "plan": 1})
    with pytest.raises(ModelError) as raised:
        await runner.run_turn(state={"plan": 2})
    later = create_runner(create_agent("a", say("ok"), repeat=True), peer)
    for number in (3, 4):
        await later.run_turn(session_id="t", state={"app:plan": number, "user:plan": number, "app:new": number})
    await peer.delete(KEY._replace(session_id="t"))

    journal = await peer.journals.read_journal(KEY, raised.value.turn_id)
    assert [dict(state) for state in journal.part_states] == [{"app:plan": 1, "user:plan": 1, "plan": 1}]
    assert [attempt.error.model_error_fields["status"] for attempt in list_values(journal, "model")] == [503, 503]
    assert [(end.status, end.error.message) for end in list_values(journal, "end")] == [("failed", "down")]


async def test_replaced_shared_values_are_deleted_with_the_last_older_session(url, create_service):
    runner = create_runner(create_agent("a", say("ok"), repeat=True), create_service(url))
    for number in range(3):
        await runner.run_turn(state={"app:plan": number})
    await asyncio.gather(runner.run_turn(session_id="newer"), runner.run_turn(session_id="newest"))
    assert execute_sql(url, "SELECT count(*) FROM adktrace_state_history") == [(2,)]
    await runner.session_service.delete(KEY)
    assert execute_sql(url, "SELECT count(*) FROM adktrace_state_history") == [(0,)]


async def test_session_of_another_user_retains_no_replaced_user_value(url, create_service):
    runner = create_runner(create_agent("a", say("ok"), repeat=True), create_service(url))
    for number, user_id in enumerate(["other", "other", "u", "u"]):
        await runner.run("go", user_id=user_id, session_id="s", state={"user:plan": number})
    await runner.session_service.delete(KEY)
    assert execute_sql(url, "SELECT count(*) FROM adktrace_state_history") == [(1,)]
