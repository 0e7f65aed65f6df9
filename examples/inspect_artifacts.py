"""A tool that lists and inspects artifacts, here the files that the user uploaded."""

import asyncio
import sys

from adktrace import Blob, Content, LlmAgent, Model, Part, RunConfig, Runner, ToolContext
from adktrace.testing import ScriptedModel, call, say

SCRIPT = [call("inspect_files"), say("You sent a table and a note.")]


async def inspect_files(ctx: ToolContext) -> dict[str, object]:
    """List the saved files, with the type and size of each."""
    files = []
    for name in await ctx.list_artifacts():
        if part := await ctx.load_artifact(name):
            files.append({"name": name, "type": part.mime_type, "bytes": part.size})
    return {"files": files}


async def main(model: str | Model) -> None:
    runner = Runner(LlmAgent("librarian", model, tools=[inspect_files]))
    uploads = [Blob(b"month,total\nMay,12\n", "text/csv", "sales.csv"), Blob(b"Call back.", "text/plain", "note.txt")]
    message = Content("user", [Part(text="How large are these?"), *(Part(inline_data=blob) for blob in uploads)])
    result = await runner.run(message, config=RunConfig(save_input_blobs_as_artifacts=True))
    for event in result.events:
        for function_response in event.content.function_responses if event.content else ():
            print(function_response.response)
    print(result.text)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else ScriptedModel(SCRIPT)))
