"""An instruction that adapts to state: the tutor stops explaining basics once the user has passed a quiz."""

import asyncio
import sys

from adktrace import CallbackContext, LlmAgent, Model, ModelRequest, ReadonlyContext, Runner, ToolContext
from adktrace.testing import ScriptedModel, call, say

SCRIPT = [call("record_quiz", {"score": 9}), say("Well done."), say("A closure captures variables, not values.")]


def build_instruction(ctx: ReadonlyContext) -> str:
    if ctx.state.get("user:level") == "advanced":
        return "You teach Python. Be brief and skip the basics."
    return "You teach Python. Explain every term. Record quiz scores."


async def record_quiz(score: int, ctx: ToolContext) -> dict[str, str]:
    """Record the user's quiz score, out of 10."""
    level = ctx.state["user:level"] = "advanced" if score >= 8 else "beginner"
    return {"level": level}


def print_instruction(ctx: CallbackContext, request: ModelRequest) -> None:
    print(f"[{ctx.session_id}] {request.instruction}")


async def main(model: str | Model) -> None:
    runner = Runner(
        LlmAgent("tutor", model, build_instruction, tools=[record_quiz], before_model_callback=print_instruction)
    )
    print((await runner.run("I scored 9 in the quiz.", user_id="ada", session_id="monday")).text)
    # A `user:` key is shared by all of the user's sessions.
    print((await runner.run("What is a closure?", user_id="ada", session_id="tuesday")).text)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else ScriptedModel(SCRIPT)))
