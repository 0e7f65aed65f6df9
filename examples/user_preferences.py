"""Load `user:preferences.json` before the agent runs, and save a summary after it."""

import asyncio
import json
import sys

from adktrace import AgentBuilder, CallbackContext, InMemoryArtifactService, Model, Part, SessionKey
from adktrace.testing import ScriptedModel, say

SCRIPT = [say("Bonjour !"), say("Au revoir !")]


async def load_preferences(ctx: CallbackContext) -> None:
    artifact = await ctx.load_artifact("user:preferences.json")
    preferences = json.loads(artifact.text) if artifact and artifact.text else {}
    ctx.state["language"] = preferences.get("language", "English")


async def save_summary(ctx: CallbackContext) -> None:
    message = ctx.user_content.text if ctx.user_content else None
    summary = json.dumps({"message": message, "language": ctx.state["language"], "reply": ctx.state["reply"]})
    version = await ctx.save_artifact("summary.json", Part(text=summary))
    print(f"summary.json version {version}: {summary}")


async def main(model: str | Model) -> None:
    artifacts = InMemoryArtifactService()
    # A name that starts with `user:` is shared by all of the user's sessions.
    preferences = Part(text='{"language": "French"}')
    await artifacts.save(SessionKey("greeter", "ada", "settings"), "user:preferences.json", preferences)
    runner = (
        AgentBuilder.create("greeter")
        .with_model(model)
        .with_instruction("Answer in {language}.")
        .with_output_key("reply")
        .with_artifact_service(artifacts)
        .with_before_agent_callback(load_preferences)
        .with_after_agent_callback(save_summary)
        .build()
    )
    for message in ("Hello", "Goodbye"):
        await runner.run(message, user_id="ada", session_id="monday")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else ScriptedModel(SCRIPT)))
