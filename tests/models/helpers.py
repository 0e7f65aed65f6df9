"""Helpers that build and send model requests."""

from adktrace.core.content import Content, FunctionResponse, Part
from adktrace.core.model import GenerationConfig, ModelRequest, ToolDeclaration

WEATHER = ToolDeclaration(
    "get_weather",
    "Look up the weather.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
OSLO = ("call_oslo", "get_weather", '{"city": "Oslo"}')
LIMA = ("call_lima", "get_weather", '{"city": "Lima"}')
SIGNATURE = "c2lnbmVkIHRob3VnaHQh"


class ChunkCollector(list):
    async def __call__(self, text):
        self.append(text)


def create_user_message(*parts):
    return Content("user", [Part(text=part) if isinstance(part, str) else part for part in parts])


def create_tool_results(content):
    results = [FunctionResponse(call.name, {"degrees": 7}, call.id) for call in content.function_calls]
    return Content("tool", [Part(function_response=result) for result in results])


async def generate_response(model, streamed=False, on_text=None, **fields):
    # Without a limit, Anthropic's client streams every call, and its non-streaming path would be untested.
    request = ModelRequest(
        **{"contents": [create_user_message("Hello")], "config": GenerationConfig(max_output_tokens=4096), **fields}
    )
    return await model.generate(request, ChunkCollector() if streamed else on_text)
