import re

from prometheus_client import CollectorRegistry, generate_latest

from adktrace import MetricsMonitor, Runner, TracingMonitor
from tests.durable_turns.helpers import LOOK_UP, Shop
from tests.replay.helpers import assert_replays
from tests.support.sidecar import SidecarProcess


async def test_a_traced_replay_is_labelled_and_not_counted(tmp_path):
    with SidecarProcess(tmp_path) as sidecar:
        monitor, registry = TracingMonitor(sidecar.endpoint), CollectorRegistry()
        runner = Runner(Shop().create_agent(LOOK_UP), monitors=[monitor], labels={"version": "1"})
        turn_id = (await runner.run("go", user_id="u", session_id="s")).turn_id
        quoted_turn_id = (await runner.run("chat", user_id="u'; echo $HOME", session_id="s")).turn_id
        assert monitor.flush()
        names = ("invocations", "model_calls", "tool_calls", "label_turns")
        totals = [sidecar.read_metric(f"adktrace_{name}_total") for name in names]

        recording = await runner.export_turn(turn_id)
        await assert_replays(runner, recording)
        replay_id = (await assert_replays(runner, recording, monitors=[monitor])).result.turn_id
        await assert_replays(runner, recording, monitors=[MetricsMonitor(registry)])
        assert monitor.flush()

        assert totals == [2, 3, 1, 2] == [sidecar.read_metric(f"adktrace_{name}_total") for name in names]
        assert b"adktrace_model_calls_total{" not in generate_latest(registry)
        turns = sidecar.get("/api/turns")["turns"]
        assert [turn["labels"].get("adktrace.replay") for turn in turns] == [turn_id, None, None]
        for query, expected in (({}, 2), ({"label": f"adktrace.replay:{turn_id}"}, 1)):
            assert [group["turns"] for group in sidecar.get("/api/breakdown", **query)["groups"]] == [expected]

        commands = [
            re.findall(r'id="replay-command"[^>]*>([^<]*)', sidecar.http.get(f"/turns/{item}").text)
            for item in (turn_id, quoted_turn_id, replay_id)
        ]
        assert commands == [
            [f"adktrace replay {turn_id} --user=u --session=s --runner MODULE:RUNNER"],
            [f"adktrace replay {quoted_turn_id} --runner MODULE:RUNNER"],
            [],
        ]
        assert turn_id in sidecar.http.get(f"/turns/{replay_id}").text
