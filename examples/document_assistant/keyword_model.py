"""A scripted replacement for a language model. It recognizes three keywords, and calls the real tools."""

import asyncio
import json
import re
from typing import Any

from adktrace import Content, FunctionCall, ModelRequest, ModelResponse, Part, TextSink

HELP_TEXT = 'Attach a text file, then write "read", "keep" or "research".'


class KeywordModel:
    name = "keyword-model"
    provider = "scripted"

    async def generate(self, request: ModelRequest, on_text: TextSink | None = None) -> ModelResponse:
        is_researcher = any(tool.name == "save_report" for tool in request.tools)
        part = await get_researcher_response(request) if is_researcher else get_assistant_response(request)
        if on_text is not None:
            for word in re.findall(r"\S+\s*", part.text or ""):
                await on_text(word)
                await asyncio.sleep(0.02)
        return ModelResponse(Content("model", [part]))


def get_assistant_response(request: ModelRequest) -> Part:
    message, results = parse_current_turn(request)
    if "research" in message and not results:
        return build_call_part("researcher", request=message)
    if not results:
        return (
            build_call_part("list_documents") if "read" in message or "keep" in message else build_text_part(HELP_TEXT)
        )
    last_result = results[-1]
    if "result" in last_result:
        name = select_document(request, message, last_result["result"])
        tool = "add_to_library" if "keep" in message else "read_document"
        return build_call_part(tool, name=name) if name else build_text_part(HELP_TEXT)
    if "task_id" in last_result:
        return build_text_part("The research has started.")
    if "added" in last_result:
        return build_text_part(f"{last_result['added']} is in your library.")
    return build_text_part(
        f"It begins: {last_result['text'][:200]}" if "text" in last_result else f"That failed. {last_result['error']}"
    )


def select_document(request: ModelRequest, message: str, names: list[str]) -> str | None:
    """Return the one of `names` that `message` mentions, or else the latest upload, or else the first."""
    if mentioned_names := [name for name in names if name.lower() in message]:
        return max(mentioned_names, key=len)
    # The runner replaces each upload with a note that quotes its artifact name.
    notes = [part.text or "" for content in request.contents if content.role == "user" for part in content.parts[1:]]
    uploaded_names = (name for note in reversed(notes) for name in names if f'"{name}"' in note)
    return next(uploaded_names, names[0] if names else None)


async def get_researcher_response(request: ModelRequest) -> Part:
    await asyncio.sleep(0.5)  # A delay that makes the running task visible on the page.
    _, results = parse_current_turn(request)
    if not results:
        return build_call_part("list_documents")
    names, documents = results[0]["result"], results[1:]
    if len(documents) < len(names):
        return build_call_part("read_document", name=names[len(documents)])
    if len(documents) > len(names):
        return build_text_part("The report is saved.")
    lines = [
        f"- {name}: {len(result.get('text', '').split())} words" for name, result in zip(names, documents, strict=True)
    ]
    return build_call_part("save_report", text="\n".join(["# A scripted report", *lines]))


def parse_current_turn(request: ModelRequest) -> tuple[str, list[Any]]:
    """Return the user's last message in lowercase, and the tool results that follow it."""
    # A turn that resumes after later messages ends with a report of its result.
    if report := re.fullmatch(r"\[system\] The earlier call .*? Its result: (.*)\n", request.contents[-1].text):
        return "", [json.loads(report[1])]
    start_index = max(index for index, content in enumerate(request.contents) if content.role == "user")
    results = [result.response for content in request.contents[start_index:] for result in content.function_responses]
    return (request.contents[start_index].parts[0].text or "").lower(), results


def build_call_part(tool: str, **args: str) -> Part:
    return Part(function_call=FunctionCall(tool, args))


def build_text_part(text: str) -> Part:
    return Part(text=f"(scripted) {text}")
