"""Conformance tests for all session backends."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from adktrace.core.content import Blob, Content, FunctionCall, FunctionResponse, Part
from adktrace.core.events import Event
from adktrace.core.model import Usage
from adktrace.services.types import SessionKey, SessionLostError
from tests.services.helpers import EDGE_CASE_STRINGS, KEY, append_events, build_event, increment_counter


async def test_open_creates_session_and_get_does_not(sessions, peer):
    assert await peer.get(KEY) is None
    assert await peer.list("app", "ada") == []
    async with sessions.open(KEY) as session:
        assert (session.state, list(session.events), list(session.unreported_tasks)) == ({}, [], [])
        assert (await peer.get(KEY)).key == KEY
    assert await peer.list("app", "ada") == ["monday"]
    assert await peer.list("app", "bob") == await peer.list("other", "ada") == []


async def test_events_round_trip(sessions, peer):
    edge_case_text = "\0 \ud800 \ud83d\ude00 😀"
    parts = [
        Part(text=edge_case_text, thought=True, provider_data={"signature": edge_case_text}),
        Part(text=""),
        Part(inline_data=Blob(bytes(range(256)), "image/png", edge_case_text)),
        Part(function_call=FunctionCall("f", {edge_case_text: [10**30, 1.0, None]}, "c1", "{")),
        Part(function_response=FunctionResponse("f", {}, "c1")),
    ]
    events = [
        Event("1", edge_case_text, "t", "i", 0.1, Content("model", parts), branch="a.b", usage=Usage(1, 2, 3, 4, 5)),
        Event("1", "a", "t", "i", 0.0, Content(), usage=Usage(), transfer_to="b", escalate=True),
        Event(
            "3",
            "a",
            "t",
            "i",
            0.0,
            state_delta={edge_case_text: edge_case_text},
            state_removed=("x",),
            summarizes_through="1",
        ),
    ]
    await append_events(sessions, *events)
    result = await peer.get(KEY)
    assert list(result.events) == events
    assert result.state == {edge_case_text: edge_case_text}


async def test_state_is_shared_by_scope_and_temporary_keys_are_not_stored(sessions, peer):
    await append_events(
        sessions, build_event(state_delta={"own": 1, "user:u": 2, "app:a": 3, "temp:t": 4}, state_removed=("temp:x",))
    )
    expected = {
        KEY: {"own": 1, "user:u": 2, "app:a": 3},
        SessionKey("app", "ada", "tuesday"): {"user:u": 2, "app:a": 3},
        SessionKey("app", "bob", "monday"): {"app:a": 3},
        SessionKey("other", "ada", "monday"): {},
    }
    for key, state in expected.items():
        async with peer.open(key) as session:
            assert session.state == state
    assert "temp:" not in repr((await peer.get(KEY)).events)


async def test_state_matches_reference_model_after_random_changes(sessions, peer):
    rng = random.Random(1)
    keys = [SessionKey("app", user, session) for user in "ab" for session in "xy"]
    names = [prefix + name for prefix in ("", "user:", "app:") for name in "pqr"]
    expected_state = {}

    def get_model_key(key, name):
        return key[: 1 if name.startswith("app:") else 2 if name.startswith("user:") else 3], name

    for step in range(80):
        key, service = rng.choice(keys), rng.choice([sessions, peer])
        if step % 17 == 16:
            await service.delete(key)
            expected_state = {model_key: value for model_key, value in expected_state.items() if model_key[0] != key}
        async with service.open(key) as session:
            assert session.state == {
                name: expected_state[get_model_key(key, name)]
                for name in names
                if get_model_key(key, name) in expected_state
            }
            delta = {name: rng.choice([step, None]) for name in rng.sample(names, 2)}
            removed = tuple(rng.sample(names, 2))
            await session.append(build_event(state_delta=delta, state_removed=removed))
        for name in removed:
            expected_state.pop(get_model_key(key, name), None)
        expected_state |= {get_model_key(key, name): value for name, value in delta.items()}


async def test_snapshots_are_immutable(sessions):
    cart = {"items": [1]}
    await append_events(sessions, build_event("one", state_delta={"cart": cart}))
    cart["items"].append(2)
    async with sessions.open(KEY) as session:
        await session.append(build_event("two", state_delta={"cart": None}))
        assert len((await sessions.get(KEY)).events) == 2
        assert json.dumps(dict(session.state)) == '{"cart": {"items": [1]}}'
        history = session.events
        assert [item.text for item in (*history, *reversed(history), *history[-5:], history[-1])] == ["one"] * 4
        with pytest.raises(TypeError, match=r'edit\("cart"\)'):
            session.state["cart"]["items"].append(3)
        with pytest.raises(TypeError):
            session.state["new"] = 1


async def test_invalid_event_is_not_stored(sessions):
    with pytest.raises(TypeError, match="bad"):
        await append_events(sessions, build_event(state_delta={"good": 1, "bad": object()}))
    result = await sessions.get(KEY)
    assert (result.state, list(result.events)) == ({}, [])


async def test_arbitrary_string_is_valid_id(sessions, peer):
    ids = ["", "z" * 100_000, *EDGE_CASE_STRINGS]
    keys = [SessionKey("app", "ada", text) for text in ids]
    keys += [SessionKey("a/b", "c", "d"), SessionKey("a", "b/c", "d"), SessionKey("\0", "\ud800", "d")]
    for number, key in enumerate(keys):
        await append_events(sessions, build_event(state_delta={"number": number}), key=key)
    assert [(await peer.get(key)).state["number"] for key in keys] == list(range(len(keys)))
    assert await peer.list("app", "ada") == ids


async def test_concurrent_appends_are_stored_in_call_order(sessions, peer):
    events = [build_event(str(n), state_delta={"last": n} if n % 2 else None) for n in range(40)]
    async with sessions.open(KEY) as session:
        await asyncio.gather(*map(session.append, events))
    result = await peer.get(KEY)
    assert (list(result.events), result.state) == (events, {"last": 39})


async def test_turns_in_one_session_are_serialized(sessions, peer):
    await asyncio.gather(*(increment_counter(service) for service in [sessions, peer] * 15))
    assert [item.text for item in (await peer.get(KEY)).events] == [str(n + 1) for n in range(30)]


async def test_hundreds_of_sessions_are_open_concurrently(sessions):
    barrier = asyncio.Barrier(200)

    async def run_turn(number):
        async with sessions.open(KEY._replace(session_id=str(number))) as session:
            await barrier.wait()
            await session.append(build_event(state_delta={f"user:{number}": 1, f"app:{number}": 1}))

    await asyncio.gather(*map(run_turn, range(200)))
    async with sessions.open(KEY) as session:
        assert len(session.state) == 400


def test_service_is_shared_across_threads_and_event_loops(sessions):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: asyncio.run(increment_counter(sessions)), range(40)))
    assert asyncio.run(sessions.get(KEY)).state == {"count": 40}


async def test_cancellation_releases_session_lock(sessions, peer):
    rng = random.Random(2)
    for _ in range(25):
        turns = [asyncio.create_task(increment_counter(service)) for service in (sessions, peer, sessions)]
        for turn in rng.choices(turns, k=5):
            await asyncio.sleep(rng.choice([0, 0, rng.random() / 100]))
            turn.cancel()
        results = await asyncio.gather(*turns, return_exceptions=True)
        assert not [result for result in results if isinstance(result, Exception)]
    async with asyncio.timeout(60):
        await increment_counter(sessions)
        await increment_counter(peer)
    result = await peer.get(KEY)
    assert [item.text for item in result.events] == [str(n + 1) for n in range(result.state["count"])]


async def test_cancelled_append_is_stored(sessions):
    async with sessions.open(KEY) as session:
        append_task = asyncio.create_task(session.append(build_event()))
        await asyncio.sleep(0)
        append_task.cancel()
    assert len((await sessions.get(KEY)).events) == 1


async def test_append_after_release_raises_session_lost_error(sessions):
    async with sessions.open(KEY) as session:
        pass
    with pytest.raises(SessionLostError, match="monday"):
        await session.append(build_event())


async def test_delete_waits_for_lock_and_retains_shared_state(sessions, peer):
    async with sessions.open(KEY) as session:
        delete_task = asyncio.create_task(peer.delete(KEY))
        await asyncio.sleep(0.05)
        await session.append(build_event(state_delta={"own": 1, "user:u": 2}))
        assert (await sessions.get(KEY)).state["own"] == 1
    await delete_task
    await peer.delete(KEY._replace(session_id="unknown"))
    assert (await sessions.get(KEY), await sessions.list("app", "ada")) == (None, [])
    async with sessions.open(KEY) as session:
        assert (session.state, list(session.events)) == ({"user:u": 2}, [])
