"""Load a model config before each call, and save the response's metadata after it."""

import asyncio
import json
import sys
from dataclasses import asdict, replace

from adktrace import CallbackContext, LlmAgent, Model, ModelRequest, ModelResponse, Part, Runner, SessionKey
from adktrace.testing import ScriptedModel, say

SCRIPT = [say("Rain.", input_tokens=12, output_tokens=2), say("Silver threads.", input_tokens=20, output_tokens=3)]


async def load_config(ctx: CallbackContext, request: ModelRequest) -> None:
    artifact = await ctx.load_artifact("model_config.json")
    if artifact and artifact.text:
        request.config = replace(request.config, **json.loads(artifact.text))
    print(f"temperature: {request.config.temperature}")


async def save_metadata(ctx: CallbackContext, response: ModelResponse) -> None:
    usage = asdict(response.usage) if response.usage else None
    metadata = {"id": response.id, "model": response.model, "finish_reason": response.finish_reason, "usage": usage}
    await ctx.save_artifact("response.json", Part(text=json.dumps(metadata)))


async def main(model: str | Model) -> None:
    runner = Runner(LlmAgent("poet", model, before_model_callback=load_config, after_model_callback=save_metadata))
    artifacts, session = runner.artifact_service, SessionKey("poet", "ada", "monday")
    for temperature in (0.1, 0.9):
        await artifacts.save(session, "model_config.json", Part(text=json.dumps({"temperature": temperature})))
        await runner.run("Describe the weather.", user_id="ada", session_id="monday")
        if artifact := await artifacts.load(session, "response.json"):
            print(f"response.json version {artifact.version}: {artifact.part.text}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else ScriptedModel(SCRIPT)))
