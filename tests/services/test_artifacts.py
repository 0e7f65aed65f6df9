"""Conformance tests for all artifact backends, followed by tests for object stores only."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from adktrace.core.content import Blob, Part
from adktrace.services.artifacts.base import Artifact
from adktrace.services.artifacts.in_memory import InMemoryArtifactService
from adktrace.services.artifacts.object_store import ObjectStoreArtifactService
from adktrace.services.types import SessionKey
from tests.services.helpers import EDGE_CASE_STRINGS, KEY

TEXT = Part(text="text")
with_object_stores = pytest.mark.parametrize("store_location", ["directory", "s3", "gcs"], indirect=True)


@pytest.fixture
def artifacts(store_location):
    return store_location.create_service() if store_location else InMemoryArtifactService()


@pytest.fixture
def peer(store_location, artifacts):
    return store_location.create_service() if store_location else artifacts


async def test_versions_start_at_zero_and_parts_round_trip(artifacts, peer):
    parts = [
        *(Part(text=text) for text in ("", None, "a\n\0\ud800", "é" * 200_000)),
        Part(inline_data=Blob(b"")),
        Part("caption", Blob(b"\n\xff", "image/png", "a.png")),
        Part(inline_data=Blob(bytes(range(256)) * 40_000)),
    ]
    assert (await peer.load(KEY, "a"), await peer.versions(KEY, "a"), await peer.list(KEY)) == (None, [], [])
    for version, part in enumerate(parts):
        assert await artifacts.save(KEY, "a", part) == version
        assert await peer.load(KEY, "a") == Artifact(version, part)
    assert [(await peer.load(KEY, "a", version)).part for version in await peer.versions(KEY, "a")] == parts
    assert [await peer.load(KEY, "a", version) for version in (-1, len(parts))] == [None, None]


async def test_user_artifacts_are_shared_and_separate_from_session_named_user(artifacts):
    session_named_user = KEY._replace(session_id="user")
    await artifacts.save(KEY, "user:prefs", TEXT)
    await artifacts.save(session_named_user, "prefs", Part(text="own"))
    assert await artifacts.list(session_named_user) == ["prefs", "user:prefs"]
    assert await artifacts.list(KEY) == ["user:prefs"]
    assert await artifacts.load(session_named_user, "user:prefs") == (0, TEXT)
    assert await artifacts.list(KEY._replace(user_id="bob")) == await artifacts.list(KEY._replace(app_name="b")) == []


async def test_arbitrary_names_and_ids_do_not_collide(artifacts, peer):
    for text in EDGE_CASE_STRINGS:
        assert await artifacts.save(KEY, text, Part(text=text)) == 0
        assert await artifacts.save(SessionKey(text, text, text), text, TEXT) == 0
    assert await peer.list(KEY) == sorted(EDGE_CASE_STRINGS)
    for text in EDGE_CASE_STRINGS:
        assert (await peer.load(KEY, text)).part.text == text
        assert await peer.list(SessionKey(text, text, text)) == [text]


async def test_invalid_arguments_raise(artifacts):
    for name, message in [("", "must not be empty"), ("user:", "must not be empty"), ("x" * 1025, "1024")]:
        with pytest.raises(ValueError, match=message):
            await artifacts.save(KEY, name, TEXT)
        assert await artifacts.load(KEY, name) is None
    with pytest.raises(TypeError, match="must be a Part"):
        await artifacts.save(KEY, "a", "text")
    with pytest.raises(TypeError, match="version must be an int"):
        await artifacts.load(KEY, "a", "../0")
    assert await artifacts.list(KEY) == []


async def test_delete_removes_all_versions_and_resets_numbering(artifacts, peer):
    for name in ("a", "a", "a", "a/b"):
        await artifacts.save(KEY, name, TEXT)
    assert [await peer.delete(KEY, "a"), await peer.delete(KEY, "a")] == [True, False]
    assert (await artifacts.load(KEY, "a", 0), await artifacts.list(KEY)) == (None, ["a/b"])
    assert await artifacts.save(KEY, "a", TEXT) == 0


def test_threads_get_distinct_versions(artifacts, peer):
    with ThreadPoolExecutor(4) as threads:
        saved = threads.map(lambda service: asyncio.run(service.save(KEY, "a", TEXT)), [artifacts, peer] * 20)
        assert sorted(saved) == list(range(40))


@with_object_stores
async def test_concurrent_processes_write_contiguous_complete_versions(store_location, spawn_process):
    processes = [
        spawn_process("save_versions", store_location.location, json.dumps(store_location.options), label, 12)
        for label in "abcd"
    ]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
    for process in processes:
        process.stdin.close()
    artifacts, loaded = store_location.create_service(), set()
    while any(process.poll() is None for process in processes):
        if latest := await artifacts.load(KEY, "race"):
            loaded.add((latest.version, latest.part.text))
        await asyncio.sleep(0.01)
    saved = {
        (version, text * repeat_count)
        for process in processes
        for version, text, repeat_count in map(json.loads, process.stdout)
    }
    assert (
        sorted(version for version, _ in saved)
        == await store_location.create_service().versions(KEY, "race")
        == list(range(48))
    )
    assert loaded <= saved == {(n, (await artifacts.load(KEY, "race", n)).part.text) for n in range(48)}


@with_object_stores
async def test_delete_concurrent_with_saves_leaves_no_gap_or_orphan(store_location):
    async def save_versions():
        service = store_location.create_service()
        for _ in range(15):
            await service.save(KEY, "a", Part(text="x" * 200_000))

    artifacts, save_tasks = (
        store_location.create_service(),
        asyncio.gather(save_versions(), save_versions(), save_versions()),
    )
    while not save_tasks.done():
        await artifacts.delete(KEY, "a")
        await asyncio.sleep(0.01)
    await save_tasks
    last = await artifacts.save(KEY, "a", TEXT)
    assert all([await artifacts.load(KEY, "a", version) for version in range(last + 1)])
    await artifacts.delete(KEY, "a")
    assert store_location.list_paths() == ["adktrace-artifacts/layout"]


@with_object_stores
async def test_newer_layout_is_rejected_without_modification(store_location):
    store_location.store.put("adktrace-artifacts/layout", b'{"version": 2}')
    for attempt in (
        store_location.create_service().save(KEY, "a", TEXT),
        store_location.create_service().load(KEY, "a"),
        store_location.create_service().list(KEY),
    ):
        with pytest.raises(RuntimeError, match=r"version 2.*Upgrade"):
            await attempt
    assert store_location.list_paths() == ["adktrace-artifacts/layout"]


@with_object_stores
async def test_forked_child_saves_or_raises_runtime_error(store_location, spawn_process):
    process = spawn_process("save_before_and_after_fork", store_location.location, json.dumps(store_location.options))
    assert process.stdout.read().split() == (
        ["0", "1", "rejected", "2"] if store_location.options else ["0", "1", "2", "3"]
    )


async def test_save_with_lost_response_is_stored_once(gcs):
    artifacts = ObjectStoreArtifactService(gcs.generate_url(), **gcs.options)
    await artifacts.save(KEY, "first", TEXT)
    gcs.fails_after_write = True
    assert [await artifacts.save(KEY, "a", TEXT) for _ in range(3)] == await artifacts.versions(KEY, "a") == [0, 1, 2]


async def test_save_that_times_out_after_commit_succeeds(gcs):
    url = gcs.generate_url()
    await ObjectStoreArtifactService(url, **gcs.options).save(KEY, "a", TEXT)
    gcs.omits_responses = True
    artifacts = ObjectStoreArtifactService(url, client_options={"timeout": "1s"}, **gcs.options)
    assert (await artifacts.save(KEY, "a", TEXT), await artifacts.versions(KEY, "a")) == (1, [0, 1])


async def test_store_without_conditional_writes_is_rejected(gcs):
    gcs.supports_conditions = False
    with pytest.raises(RuntimeError, match="conditional writes"):
        await ObjectStoreArtifactService(gcs.generate_url(), **gcs.options).save(KEY, "a", TEXT)
