"""Delegate to a background agent: the turn ends immediately, and the next turn receives the result."""

import asyncio
import sys

from adktrace import AgentTool, LlmAgent, Model, Part, Runner, SessionKey, ToolContext
from adktrace.testing import ScriptedModel, call, say

ASSISTANT_SCRIPT = [
    call("researcher", {"request": "Compare kettles."}),
    say("I have asked for that."),
    say("Take the steel one."),
]
RESEARCHER_SCRIPT = [call("save_report", {"text": "Steel lasts longest."}), say("The report is saved: steel wins.")]


async def save_report(text: str, ctx: ToolContext) -> dict[str, int]:
    """Save the finished report."""
    return {"version": await ctx.save_artifact("report.md", Part(text=text))}


async def main(assistant_model: str | Model, research_model: str | Model) -> None:
    researcher = LlmAgent(
        "researcher",
        research_model,
        "Answer the request in a report, and save it.",
        description="Researches a question in depth.",
        tools=[save_report],
        background=True,
    )
    assistant = LlmAgent(
        "assistant", assistant_model, "Leave all research to the researcher.", tools=[AgentTool(researcher)]
    )
    async with Runner(assistant) as runner:
        print((await runner.run("Which kettle should I buy?", user_id="ada", session_id="monday")).text)
        for task in await runner.tasks.list(user_id="ada", session_id="monday"):
            record = await runner.tasks.wait(task.id)
            print(f"{record.title} {record.status}: {record.result}")
        print("artifacts of the session:", await runner.artifact_service.list(SessionKey("assistant", "ada", "monday")))
        print((await runner.run("Well?", user_id="ada", session_id="monday")).text)


if __name__ == "__main__":
    model_name = sys.argv[1] if len(sys.argv) > 1 else None
    asyncio.run(main(model_name or ScriptedModel(ASSISTANT_SCRIPT), model_name or ScriptedModel(RESEARCHER_SCRIPT)))
