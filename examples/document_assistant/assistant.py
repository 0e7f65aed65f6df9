"""The agents and their tools. This module does not depend on the web framework."""

from adktrace import LlmAgent, Model, Part, ToolContext


async def list_documents(ctx: ToolContext) -> list[str]:
    """List the uploads and reports of this chat, and the user's library."""
    return await ctx.list_artifacts()


async def read_document(name: str, ctx: ToolContext) -> dict[str, str]:
    """Read a text document. Other files, such as PDFs, cannot be read."""
    document = await ctx.load_artifact(name)
    if document is None:
        return {"error": f"There is no document named {name}."}
    return {"text": document.as_text()}


async def add_to_library(name: str, ctx: ToolContext) -> dict[str, str]:
    """Copy a document to the user's library, which all of their chats can read."""
    document = await ctx.load_artifact(name)
    if document is None:
        return {"error": f"There is no document named {name}."}
    await ctx.save_artifact(f"user:{name.removeprefix('user:')}", document)
    return {"added": name}


async def save_report(text: str, ctx: ToolContext) -> dict[str, str]:
    """Save the finished report, in Markdown."""
    await ctx.save_artifact("report.md", Part(text=text))
    return {"saved": "report.md"}


def create_assistant(model: Model | str) -> LlmAgent:
    researcher = LlmAgent(
        name="researcher",
        description="Studies all the documents and writes a report. It takes a while.",
        model=model,
        instruction="Read every document, save a report that answers the request, and reply with one sentence.",
        tools=[list_documents, read_document, save_report],
        background=True,
    )
    return LlmAgent(
        name="assistant",
        model=model,
        instruction="Answer from the user's documents, and read one before you quote it. Delegate long research.",
        tools=[list_documents, read_document, add_to_library, researcher],
    )
