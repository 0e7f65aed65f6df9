"""A monitor that logs each step with the ids of its turn and invocation."""

import asyncio
import logging
import sys

from adktrace import LlmAgent, Model, Monitor, ReadonlyContext, Runner, Step
from adktrace.testing import ScriptedModel, call, say

SCRIPT = [call("get_stock", {"item": "kettle"}), say("I could not look that up.")]

logger = logging.getLogger("shop")


class LoggingMonitor(Monitor):
    def on_end(self, ctx: ReadonlyContext, step: Step) -> None:
        logger.log(
            logging.WARNING if step.outcome == "error" else logging.INFO,
            "turn=%s invocation=%s %s %s: %s in %.1f ms",
            ctx.turn_id,
            ctx.invocation_id,
            step.kind,
            step.name,
            step.error or step.outcome,
            step.duration * 1000,
        )


def get_stock(item: str) -> int:
    """Return the quantity of an item in the warehouse."""
    raise ConnectionError("The warehouse is unreachable.")


async def main(model: str | Model) -> None:
    runner = Runner(LlmAgent("clerk", model, tools=[get_stock]), monitors=[LoggingMonitor()])
    print(await runner.ask("Do we have a kettle?"))


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message)s")
    logger.setLevel(logging.INFO)
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else ScriptedModel(SCRIPT)))
