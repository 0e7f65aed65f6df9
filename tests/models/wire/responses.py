"""OpenAI's Responses API."""

from tests.models.wire import chat

NAME = "openai-responses:gpt-6.1-sol"
BASE_PATH = "/v1"
PATH = "/v1/responses"
KEY_HEADER = "authorization"
USAGE = {
    "input_tokens": 100,
    "output_tokens": 20,
    "total_tokens": 120,
    "input_tokens_details": {"cached_tokens": 30},
    "output_tokens_details": {"reasoning_tokens": 8},
}

build_error = chat.build_error


def build_body(response):
    output = []
    if response.thought:
        summary = [{"type": "summary_text", "text": response.thought}]
        output.append({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": response.signature})
    if text := "".join(response.chunks):
        part = {"type": "output_text", "text": text, "annotations": []}
        part = {"type": "refusal", "refusal": text} if response.finish == "refusal" else part
        output.append({"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]})
    for call_id, name, arguments in response.calls:
        call = {"id": f"fc_{call_id}", "call_id": call_id, "name": name, "arguments": arguments}
        output.append({"type": "function_call", "status": "completed", **call})
    is_truncated = response.finish == "length"
    return {
        "id": "response-1",
        "object": "response",
        "created_at": 1_700_000_000,
        "model": "served-model",
        "status": "incomplete" if is_truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": USAGE if response.has_usage else None,
    }


def build_item_events(item, response):
    """Return the initial state of `item` and its delta events."""
    if item["type"] == "function_call":
        chunks = (item["arguments"][:4], item["arguments"][4:])
        return {**item, "arguments": ""}, [
            ("function_call_arguments.delta", {"delta": text_chunk}) for text_chunk in chunks
        ]
    if item["type"] == "reasoning":
        return {**item, "summary": [], "encrypted_content": None}, [
            ("reasoning_summary_part.added", {"summary_index": 0, "part": {"type": "summary_text", "text": ""}}),
            ("reasoning_summary_text.delta", {"summary_index": 0, "delta": response.thought}),
        ]
    kind, field = ("refusal", "refusal") if response.finish == "refusal" else ("output_text", "text")
    deltas = [
        (f"{kind}.delta", {"content_index": 0, "delta": text_chunk, "logprobs": []}) for text_chunk in response.chunks
    ]
    done = (f"{kind}.done", {"content_index": 0, field: "".join(response.chunks), "logprobs": []})
    return {**item, "content": []}, [*deltas, done]


def build_events(response):
    final = build_body(response)
    initial_response = {**final, "status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    named_events = [("created", {"response": initial_response})]
    for index, item in enumerate(final["output"]):
        start, deltas = build_item_events(item, response)
        named_events.append(("output_item.added", {"output_index": index, "item": start}))
        named_events += [(name, {"output_index": index, "item_id": item["id"], **fields}) for name, fields in deltas]
        named_events.append(("output_item.done", {"output_index": index, "item": item}))
    named_events.append((final["status"], {"response": final}))
    return [
        {"type": f"response.{name}", "sequence_number": n, **fields} for n, (name, fields) in enumerate(named_events)
    ]


def build_stream_error(message):
    return {"type": "error", "code": "server_error", "message": message, "param": None, "sequence_number": 99}
