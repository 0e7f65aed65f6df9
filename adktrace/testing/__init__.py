"""Test doubles and turn replay, for agent tests that need no API key and no network."""

from adktrace.testing.recording_monitor import RecordingMonitor
from adktrace.testing.scripted_model import ScriptedModel, call, calls, fail, say
lazy from adktrace.runtime.recording.turn_recording import RecordingError, TurnRecording
lazy from adktrace.testing.replay.divergence import Divergence
lazy from adktrace.testing.replay.replayer import ReplayReport, replay_turn

__all__ = [
    "Divergence",
    "RecordingError",
    "RecordingMonitor",
    "ReplayReport",
    "ScriptedModel",
    "TurnRecording",
    "call",
    "calls",
    "fail",
    "replay_turn",
    "say",
]
