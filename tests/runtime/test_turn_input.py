"""The uploads and the state that a caller passes to a turn."""

from adktrace import Blob, Content, Part, RunConfig, StateChange
from adktrace.testing import say
from tests.runtime.helpers import RecordingRunner, create_agent


async def upload_files(runner, names):
    """Run a turn with one upload per name, whose data is its index, and return the references that the model gets."""
    parts = [Part(inline_data=Blob(bytes([index]), "image/png", name)) for index, name in enumerate(names)]
    await runner.run_turn(Content("user", parts), config=RunConfig(save_input_blobs_as_artifacts=True))
    return [part.text for part in runner.agent.model.requests[-1].contents[-1].parts]


async def test_uploads_with_one_name_are_separate_artifacts():
    runner = RecordingRunner(create_agent("a", say("ok")))
    references = await upload_files(runner, ["a.png", "a.png", "a-2.png", "a.png", "user:b", "user_b"])
    names = [reference.split('"')[1] for reference in references]
    assert names == ["a.png", "a-3.png", "a-2.png", "a-4.png", "user_b", "user_b-2"]
    for index, name in enumerate(names):
        assert (await runner.load_artifact(name, user_id="u", session_id="s")).as_bytes() == bytes([index])


async def test_upload_in_a_later_turn_is_referenced_by_version():
    runner = RecordingRunner(create_agent("a", say("ok"), repeat=True))
    assert await upload_files(runner, ["a.png"]) == ['[An uploaded file (image/png) is saved as the artifact "a.png".]']
    assert 'version 1 of the artifact "a.png"' in (await upload_files(runner, ["a.png"]))[0]


async def test_state_argument_is_recorded_in_the_invocation_step():
    runner = RecordingRunner(create_agent("a", say("ok"), repeat=True))
    await runner.run_turn(state={"plan": "free"})
    await runner.run_turn(None, state={"plan": "pro", "temp:flag": True})
    assert [(step.kind, step.state_changes) for step in runner.monitor.steps if step.state_changes] == [
        ("invocation", (StateChange("plan", None, "free", added=True),)),
        ("invocation", (StateChange("plan", "free", "pro"), StateChange("temp:flag", None, True, added=True))),
    ]
