"""Conformance tests for all memory backends."""

import asyncio

import pytest

from adktrace import LlmAgent, Runner, load_memory
from adktrace.core.content import Content, Part
from adktrace.core.events import Event
from adktrace.services.memory.in_memory import InMemoryMemoryService
from adktrace.services.memory.sql_service import DatabaseMemoryService
from adktrace.services.types import Session
from adktrace.testing import RecordingMonitor, ScriptedModel, call, say
from tests.services.helpers import EDGE_CASE_STRINGS, KEY, build_event, increment_counter


@pytest.fixture
def memory(url_or_none, create_service):
    return create_service(url_or_none, DatabaseMemoryService) if url_or_none else InMemoryMemoryService()


def build_session(*texts, key=KEY):
    return Session(key, {}, [build_event(text) for text in texts])


async def search_texts(memory, query, **options):
    return [match.text for match in await memory.search("app", "ada", query, **options)]


async def test_matches_are_ordered_by_score(memory):
    texts = [
        "My dog's name is Rex.",
        "The name of the street is long, and hard to spell.",
        "What is it? It is my turn.",
    ]
    await memory.add_session(build_session(*reversed(texts)))
    best, second = await memory.search("app", "ada", "What is my dog's name?")
    assert (best.text, best.author, best.session_id, best.timestamp) == (texts[0], "user", "monday", 1.5)
    assert second.text == texts[1]
    assert best.score > second.score > 0
    assert await search_texts(memory, "name dog", limit=1) == texts[:1]
    assert await search_texts(memory, "name", limit=0) == await search_texts(memory, "giraffe") == []
    assert (await search_texts(memory, "what is it"))[0] == texts[2]


async def test_other_users_do_not_affect_results_or_scores(memory):
    await memory.add_session(build_session("secret plan", "plan b"))
    before = await memory.search("app", "ada", "secret plan")
    await memory.add_session(build_session("secret", "secret plan", key=KEY._replace(user_id="Ada")))
    await memory.add_session(build_session("secret", key=KEY._replace(app_name="other")))
    assert len(before) == 2
    assert await memory.search("app", "ada", "secret plan") == before
    assert await memory.search("app", "", "secret") == []


async def test_terms_match_across_case_accents_inflections_and_scripts(memory):
    cases = {
        "CAFE": "A café",
        "cat runs": "Running cats",
        "東京": "私は東京に住んでいます",
        "москва": "Москва",
        "किताब": "मेरी किताब",
        "서울": "서울에서 살아요",
        "4711": "order_4711",
    }
    await memory.add_session(build_session(*cases.values()))
    assert {query: await search_texts(memory, query) for query in cases} == {
        query: [text] for query, text in cases.items()
    }


async def test_query_syntax_characters_are_plain_text(memory):
    edge_case_text = " ".join(EDGE_CASE_STRINGS) + " tea"
    await memory.add_session(build_session(edge_case_text, "coffee"))
    for query in ['"tea', "NOT tea", "tea*", "-tea", "!tea & (", "terms:tea", "NEAR(tea", "tea\0", "\ud800tea"]:
        assert await search_texts(memory, query) == [edge_case_text]
    for query in ["", "  ", "*", '""', "cof*", "%"]:
        assert await search_texts(memory, query) == []


async def test_large_message_and_large_query_match(memory):
    text = " ".join(f"w{number}" for number in range(60_000))
    await memory.add_session(build_session(text))
    assert await search_texts(memory, text) == [text]


async def test_add_session_is_idempotent_and_forget_session_deletes(memory):
    session = build_session("tea one", "tea two")
    await memory.add_session(Session(KEY, {}, session.events[:1]))
    await asyncio.gather(*(memory.add_session(session) for _ in range(3)))
    await memory.add_session(build_session("tea three", key=KEY._replace(session_id="tuesday")))
    assert sorted(await search_texts(memory, "tea")) == ["tea one", "tea three", "tea two"]
    await memory.forget_session(KEY)
    assert await search_texts(memory, "tea") == ["tea three"]


async def test_thoughts_and_summaries_are_not_indexed(memory):
    thought = Event("1", "agent", "t", "i", 0.0, Content("model", [Part(text="tea", thought=True)]))
    await memory.add_session(Session(KEY, {}, [thought, build_event("tea", summarizes_through="1")]))
    assert await search_texts(memory, "tea") == []


async def test_load_memory_tool_searches_only_current_user(memory):
    model, monitor = ScriptedModel([call("load_memory", {"query": "dog"}), say("Hm.")], repeat=True), RecordingMonitor()
    runner = Runner(LlmAgent(name="a", model=model, tools=[load_memory]), memory_service=memory, monitors=[monitor])

    async def run_and_get_memories(user_id, message):
        result = await runner.run(message, user_id)
        await runner.add_session_to_memory(user_id=user_id, session_id=result.session_id)
        return [item["text"] for item in result.events[1].content.parts[0].function_response.response["memories"]]

    assert await run_and_get_memories("ada", "My dog is Rex.") == []
    assert monitor.tree() == "invocation a\n  agent a\n    model scripted\n    tool load_memory\n    model scripted"
    assert (await run_and_get_memories("bob", "Who?"), await run_and_get_memories("ada", "Who?")) == (
        [],
        ["My dog is Rex."],
    )


async def test_memory_is_durable_and_shares_database_with_sessions(url, create_service):
    sessions = create_service(url)
    await asyncio.gather(
        increment_counter(sessions), create_service(url, DatabaseMemoryService).add_session(build_session("tea"))
    )
    assert await search_texts(create_service(url, DatabaseMemoryService), "tea") == ["tea"]
