"""A tool that requests permission for the path in its arguments."""

import asyncio
import sys

from adktrace import FileAccess, LlmAgent, Model, PermissionRequest, Permissions, Runner, ToolContext
from adktrace.testing import ScriptedModel, call, say

SCRIPT = [
    call("write_file", {"path": "notes.txt", "text": "Buy tea."}),
    call("write_file", {"path": "notes.txt", "text": "Buy milk."}),
    call("write_file", {"path": "../notes.txt", "text": "Buy milk."}),
    say("I wrote the first note, and was not allowed to write the others."),
]


async def write_file(path: str, text: str, ctx: ToolContext) -> dict[str, str]:
    """Write a text file."""
    target = ctx.files_dir / path
    # Creating a file in the session's directory needs no prompt. Overwriting one, or writing elsewhere, does.
    file_exists = target.exists()
    reason = f"{'Replace' if file_exists else 'Create'} {path}"
    if not await ctx.request_permission(FileAccess(path, "write"), reason, force_prompt=file_exists):
        return {"error": "The user declined."}
    target.write_text(text, encoding="utf-8")
    print(f"wrote {path}: {text}")
    return {"written": path}


def decline_request(request: PermissionRequest) -> bool:
    """Deny every request. To decide interactively, pass `adktrace.terminal_prompter` instead."""
    print(f"declined: {request.reason}")
    return False


async def main(model: str | Model) -> None:
    runner = Runner(LlmAgent("scribe", model, tools=[write_file]), permissions=Permissions(prompter=decline_request))
    print(await runner.ask("Put 'Buy tea.' in notes.txt, then change it to milk, and copy it to the parent directory."))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else ScriptedModel(SCRIPT)))
