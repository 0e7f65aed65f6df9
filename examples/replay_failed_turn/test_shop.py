"""The regression test. README.md creates `order.json`."""

from shop import agent

from adktrace.testing import TurnRecording, replay_turn


async def test_a_lower_case_order_id_is_found() -> None:
    """Replay the turn with the real `find_order`."""
    report = await replay_turn(agent, TurnRecording.load("order.json"), live_tools=["find_order"])
    assert report.divergence is None, str(report)
