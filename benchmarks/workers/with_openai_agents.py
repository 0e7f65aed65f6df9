import itertools
import json
from typing import Any

import agents
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from workload import CALLS, INPUT_TOKENS, INSTRUCTION, OUTPUT_TOKENS, PROMPT, REPLY, Turn, book_room, get_weather

text = ResponseOutputText(type="output_text", text=REPLY, annotations=[])
script = itertools.cycle(
    [
        *(
            ResponseFunctionToolCall(type="function_call", call_id=name, name=name, arguments=json.dumps(args))
            for name, args in CALLS
        ),
        ResponseOutputMessage(type="message", id="reply", role="assistant", status="completed", content=[text]),
    ]
)


class Scripted(agents.Model):
    async def get_response(self, *args: Any, tracing: Any, **options: Any) -> agents.ModelResponse:
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
        with agents.generation_span(model="gpt-4o-mini", usage=usage, disabled=tracing.is_disabled()):
            return agents.ModelResponse([next(script)], agents.Usage(requests=1, **usage), None)

    def stream_response(self, *args: Any, **options: Any) -> Any:
        raise NotImplementedError("The benchmark does not stream.")


def make_turn(provider: Any) -> Turn:
    agents.set_trace_processors([])
    if provider:
        from openinference.instrumentation import TraceConfig
        from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

        without_content = TraceConfig(hide_inputs=True, hide_outputs=True)
        OpenAIAgentsInstrumentor().instrument(tracer_provider=provider, config=without_content)
    tools = [agents.function_tool(get_weather), agents.function_tool(book_room)]
    agent = agents.Agent("planner", model=Scripted(), instructions=INSTRUCTION, tools=tools)
    config = agents.RunConfig(tracing_disabled=not provider, trace_include_sensitive_data=False)

    async def run_turn() -> str:
        return (await agents.Runner.run(agent, PROMPT, run_config=config)).final_output

    return run_turn
