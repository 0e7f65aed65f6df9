"""Converts the result of an MCP tool call to the function response that the model receives."""

import base64
import json
import mimetypes
import re
from typing import Any

lazy from mcp_types import CallToolResult, ContentBlock

from adktrace.core.content import Blob, Part
from adktrace.core.ids import generate_id
from adktrace.runtime.contexts import ToolContext

# Matches the invalid value in the error messages of pydantic and jsonschema, which most servers validate with.
_QUOTED_INPUT_PATTERN = re.compile(
    r", input_value=.*(?=\]$)|, input_value=.*|(?<=Input validation error: ).+(?= (?:is(?! a required)|does|has) )",
    re.MULTILINE,
)


async def convert_tool_result(result: CallToolResult, tool_name: str, ctx: ToolContext) -> dict[str, Any]:
    """Convert `result` to a function response, saving binary content as artifacts through `ctx`.

    The server's data is nested under "result", so only `isError` can mark the call as failed.
    """
    texts = [block.text for block in result.content if block.type == "text"]
    data = result.structured_content
    response: dict[str, Any]
    if result.is_error:
        response = {
            "error": redact_quoted_inputs("\n".join(texts)).strip() or "The MCP tool failed without an error message."
        }
        if data is not None:
            response["details"] = data
    elif data is None:
        response = {"result": "\n".join(texts)}
    else:
        # Python servers also wrap a non-object value in {"result": ...}. Avoid wrapping it twice.
        value = data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
        response = {"result": value}
        if not _is_duplicate_text(texts, value):
            response["text"] = "\n".join(texts)
    attachments = [await _convert_attachment(block, tool_name, ctx) for block in result.content if block.type != "text"]
    return {**response, "attachments": attachments} if attachments else response


def redact_quoted_inputs(message: str) -> str:
    """Remove the argument values that a validation error quotes from `message`.

    Error messages are recorded even if content capture is off, and the model already has the arguments.
    """
    return _QUOTED_INPUT_PATTERN.sub(lambda match: "" if match[0].startswith(",") else "a value", message)


def _is_duplicate_text(texts: list[str], value: Any) -> bool:
    """Return whether `texts` only repeats the structured `value`, which would double its token cost."""
    if not texts or texts in ([value], value):
        return True
    try:
        parsed = [json.loads(text) for text in texts]
    except ValueError, RecursionError:
        return False
    return parsed in ([value], value, [{"result": value}])


async def _convert_attachment(block: ContentBlock, tool_name: str, ctx: ToolContext) -> dict[str, Any]:
    if block.type == "image" or block.type == "audio":
        return await _save_blob(block.data, block.mime_type, tool_name, ctx)
    if block.type == "resource":
        resource = block.resource
        if hasattr(resource, "blob"):
            return {"uri": resource.uri, **await _save_blob(resource.blob, resource.mime_type, tool_name, ctx)}
        return {"uri": resource.uri, "text": resource.text}
    return block.model_dump(mode="json", include={"uri", "name", "description", "mime_type"}, exclude_none=True)


async def _save_blob(encoded: str, mime_type: str | None, tool_name: str, ctx: ToolContext) -> dict[str, Any]:
    """Save the base64 data `encoded` as an artifact, because in the history it would fill the context window."""
    # Some servers omit the padding, or use the URL-safe alphabet, whose - and _ b64decode would silently discard.
    data = base64.b64decode(encoded.replace("-", "+").replace("_", "/") + "==")
    blob = Blob(data, mime_type or "application/octet-stream")
    name = f"{tool_name}-{generate_id()[-12:]}{mimetypes.guess_extension(blob.mime_type) or ''}"
    await ctx.save_artifact(name, Part(inline_data=blob))
    return {"artifact": name, "mime_type": blob.mime_type, "size": len(blob.data)}
