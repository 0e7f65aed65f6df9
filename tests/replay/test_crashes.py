"""Turns whose process died, and that another process resumed."""

import pytest

from adktrace import FunctionTool
from tests.durable_turns.helpers import BLOCK, LOOK_UP, REFUND
from tests.durable_turns.test_recovery import crash, shop
from tests.replay.helpers import assert_replays

__all__ = ["crash", "shop"]


@pytest.mark.parametrize(
    ("plan", "is_idempotent", "ask"),
    [
        ([LOOK_UP, BLOCK], False, []),
        ([LOOK_UP, BLOCK], True, []),
        ([BLOCK], False, ["block"]),
        ([("worker", {"request": "go"})], False, []),
        ([("worker", {"request": "go"})], False, ["refund"]),
    ],
)
async def test_a_crashed_and_resumed_turn_replays(shop, crash, plan, is_idempotent, ask):
    def create_tree():
        block = FunctionTool(shop.block, idempotent=is_idempotent)
        return shop.create_agent(*plan, tools=[block, shop.create_agent(REFUND, BLOCK, name="worker", tools=[block])])

    runner, result = await crash(create_tree, ask=ask)
    recording, effects = await runner.export_turn(result.turn_id), list(shop.effects)
    assert "unfinished" in [part["status"] for part in recording.document["parts"]]
    assert (await assert_replays(create_tree(), recording)).result.text == "done"
    assert shop.effects == effects
