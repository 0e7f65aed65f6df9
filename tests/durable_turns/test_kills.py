"""Three processes race to answer and resume turns on PostgreSQL, and are killed at seeded random moments.

ADKTRACE_TEST_KILLS sets the number of kills.
"""

import asyncio
import multiprocessing
import os
import random
import signal
from collections import Counter

import pytest

from adktrace import SessionKey
from tests.durable_turns import workers

KILL_COUNT = int(os.environ.get("ADKTRACE_TEST_KILLS", "12"))


def kill_workers(url, log_path):
    context, generator = multiprocessing.get_context("forkserver"), random.Random(16)
    context.set_forkserver_preload([workers.__name__, "asyncpg"])

    def start_worker(seed):
        is_ready = context.Event()
        process = context.Process(target=workers.run_worker, args=(url, log_path, seed, is_ready), daemon=True)
        process.start()
        assert is_ready.wait(60)
        return process

    def kill_worker(process):
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, "the worker failed before it was killed"

    processes = [start_worker(seed) for seed in range(3)]
    try:
        for seed in range(3, 3 + KILL_COUNT):
            index = generator.randrange(3)
            processes[index].join(generator.uniform(0, 0.2))
            kill_worker(processes[index])
            processes[index] = start_worker(seed)
    finally:
        for process in processes:
            process.kill()
    for process in processes:
        kill_worker(process)


@pytest.mark.timeout(120 + 5 * KILL_COUNT)
async def test_no_approval_is_lost_and_no_effect_is_repeated(postgres, create_service, tmp_path):
    url, log_path = postgres.create_schema(), tmp_path / "log"
    await asyncio.to_thread(kill_workers, url, log_path)

    sessions = create_service(url)
    runner, results = workers.create_runner(sessions, log_path), {}
    for session_id in await sessions.list("shop", "user"):
        if events := (await runner.get_session(session_id=session_id)).events:
            await workers.resume_turn(runner, log_path, events[0].turn_id, session_id)
            results[session_id] = events[0].turn_id
    while await workers.answer_and_resume(runner, log_path):
        pass
    lines = Counter(tuple(line.split()) for line in log_path.read_text().splitlines())

    assert lines
    assert [line for line, count in lines.items() if line[0] != "suspended" and count > 1] == []
    unknown_count = 0
    for session_id, turn_id in results.items():
        result = await runner.resume(turn_id, session_id=session_id)
        assert result.status == "completed"
        responses = {
            item.name: item.response
            for event in result.events
            if event.content
            for item in event.content.function_responses
        }
        assert responses["look_up"] == {"result": "found"}
        journal = await sessions.journals.read_journal(SessionKey("shop", "user", session_id), turn_id)
        for name in ("notify", "refund", "pay"):
            records = [value for kind, key, value in journal.entries if kind == "tool" and f"tool:{name}#" in key]
            has_effect = ("effect", session_id, name) in lines
            is_requested = ("suspended", session_id, name) in lines or ("approved", session_id, name) in lines
            if records and records[-1].result == {"result": "applied"}:
                assert has_effect
            elif records:
                assert "result is unknown" in records[-1].result["error"]
                unknown_count += 1
                if is_requested:
                    # The approval was applied: only a kill after the commit of the call's start makes it unknown.
                    assert any(kind == "start" and f"tool:{name}#" in key for kind, key, _ in journal.entries)
            else:
                assert (name, is_requested) == ("pay", False)
                assert "result is unknown" in responses["cashier"]["error"]
    assert unknown_count <= 2 * (KILL_COUNT + 3), "a kill interrupts at most one batch of two calls"
    print(f"{KILL_COUNT} kills, {len(results)} turns, {unknown_count} unknown results")
