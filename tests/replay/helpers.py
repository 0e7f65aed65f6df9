import asyncio

import pytest

from adktrace.testing import TurnRecording, replay_turn
from tests.durable_turns.helpers import IDS


async def record_turn(runner, message="go", **options):
    """Run a turn that may fail, and return its recording."""
    try:
        turn_id = (await runner.run(message, **IDS, **options)).turn_id
    except Exception as error:  # noqa: BLE001 - A failed turn is recorded too.
        turn_id = error.turn_id
    return await runner.export_turn(turn_id, **IDS)


async def cancel_turn(runner, is_blocked):
    """Start a turn, cancel it once the event `is_blocked` is set, and return its id."""
    task = asyncio.create_task(runner.run("go", **IDS))
    await is_blocked.wait()
    await asyncio.sleep(0.05)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    return (await runner.get_session(**IDS)).events[-1].turn_id


def reload_recording(recording, directory):
    recording.save(directory / "turn.json")
    return TurnRecording.load(directory / "turn.json")


async def assert_replays(agent, recording, **options):
    report = await replay_turn(agent, recording, **options)
    assert report.divergence is None, str(report)
    return report
