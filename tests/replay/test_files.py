import json
import stat

import pytest

from adktrace import Event, LlmAgent, Runner, SessionKey
from adktrace.testing import RecordingError, ScriptedModel, TurnRecording, say
from tests.durable_turns.helpers import IDS
from tests.replay.helpers import record_turn


@pytest.fixture
async def path(tmp_path):
    runner = Runner(LlmAgent("a", ScriptedModel([say("Grüße \ud83d")])))
    (await record_turn(runner, state={"price": 2.0})).save(tmp_path / "new" / "turn.json")
    return tmp_path / "new" / "turn.json"


def test_a_file_is_private_readable_and_stable(path):
    data = path.read_bytes()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert data.decode().startswith('{\n  "format": "adktrace-recording",\n  "version": 1,\n')
    assert r"Grüße \ud83d" in data.decode()
    TurnRecording.load(path).save(path)
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    "convert",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text)).encode(),
    ],
)
def test_a_reformatted_file_loads(path, convert):
    document = TurnRecording.load(path).document
    path.write_bytes(convert(path.read_text(encoding="utf-8")))
    assert TurnRecording.load(path).document == document


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda data: data[:200], "damaged or is not a recording"),
        (lambda data: b"", "not valid JSON"),
        (lambda data: b"\xff" + data, "not valid JSON"),
        (lambda data: b"[" * 1_000_000, "not valid JSON"),
        (lambda data: b"[]", "is not a recording"),
        (lambda data: data.replace(b'"go"', b'"no"'), "was edited"),
        (lambda data: data.replace(b'"price": 2.0', b'"price": 2'), "was edited"),
        (lambda data: json.dumps(json.loads(data), sort_keys=True).encode(), "their order"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "newer format version 2"),
        (lambda data: data.replace(b'"version": 1', b'"version": "1"'), "is damaged"),
    ],
)
def test_an_invalid_file_gets_one_line_with_its_cause(path, convert, message):
    path.write_bytes(convert(path.read_bytes()))
    with pytest.raises(RecordingError, match=message) as caught:
        TurnRecording.load(path)
    assert "\n" not in str(caught.value)


async def test_a_turn_without_a_journal_is_named_as_such(sessions):
    async with sessions.open(SessionKey("a", *IDS.values())) as session:
        await session.append(Event("e", "user", "old", "i", 0.0))
    runner = Runner(LlmAgent("a", ScriptedModel([])), session_service=sessions)
    for ids in (IDS, {}):
        with pytest.raises(KeyError, match="an earlier adktrace release stored it"):
            await runner.export_turn("old", **ids)
    with pytest.raises(KeyError, match="has no turn 'missing'"):
        await runner.export_turn("missing", **IDS)
