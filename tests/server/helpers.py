"""Sidecars that forward to a server, and live reports."""

import time

from adktrace.semconv.live_report import LiveReport, LiveStep, encode_report
from tests.support.sidecar import SidecarProcess


def create_sidecar(directory, server, *flags, protocol="grpc", pod="pod-a"):
    url = f"grpc://{server.endpoint}" if protocol == "grpc" else server.url
    return SidecarProcess(directory, "--forward", url, *flags, env={"OTEL_RESOURCE_ATTRIBUTES": f"k8s.pod.name={pod}"})


def report_open_tools(receiver, *turns, process_id="process"):
    """Report that each of `turns` has waited in the tool `search` for two seconds."""
    steps = [
        LiveStep(
            "tool",
            "search",
            "running",
            2.0,
            turn.trace_id.hex(),
            "ab" * 8,
            turn.root_id.hex(),
            turn.turn_id,
            session_id=turn.session,
            user_id=turn.user,
            location="tools.py:7 in search",
        )
        for turn in turns
    ]
    receiver.send(encode_report(LiveReport(process_id, time.time_ns(), "shop", steps)).SerializeToString(), "/v1/logs")


def list_open_steps(receiver, turn):
    return [step for step in receiver.get("/api/live")["steps"] if step["turn_id"] == turn.turn_id]


def find_turn(receiver, turn_id, **expected_fields):
    """Return the turn `turn_id` if it is stored and has `expected_fields`."""
    document = receiver.http.get(f"/api/turns/{turn_id}").json()
    return document if ({"turn_id": turn_id} | expected_fields).items() <= document.items() else None
