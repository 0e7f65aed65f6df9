"""OpenAI's Chat Completions, as compatible servers implement it."""

NAME = "llama3.2:3b"
BASE_PATH = "/v1"
PATH = "/v1/chat/completions"
KEY_HEADER = "authorization"
USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 20,
    "total_tokens": 120,
    "prompt_tokens_details": {"cached_tokens": 30},
    "completion_tokens_details": {"reasoning_tokens": 8},
}
HEAD = {"id": "response-1", "created": 1_700_000_000, "model": "served-model"}


def get_finish_reason(response):
    if response.calls and response.finish == "stop":
        return "tool_calls"
    return "stop" if response.finish == "refusal" else response.finish


def get_text_field(response):
    return "refusal" if response.finish == "refusal" else "content"


def build_tool_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def build_body(response):
    message = {"role": "assistant", "content": None, get_text_field(response): "".join(response.chunks) or None}
    if response.thought:
        message["reasoning_content"] = response.thought
    if response.calls:
        message["tool_calls"] = [build_tool_call(*call) for call in response.calls]
    choice = {"index": 0, "message": message, "finish_reason": get_finish_reason(response)}
    return {
        **HEAD,
        "object": "chat.completion",
        "choices": [choice],
        **({"usage": USAGE} if response.has_usage else {}),
    }


def build_chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {**HEAD, "object": "chat.completion.chunk", "choices": [choice], "usage": None}


def build_events(response):
    deltas = [{"role": "assistant", "content": ""}]
    if response.thought:
        deltas.append({"reasoning_content": response.thought})
    deltas += [{get_text_field(response): text_chunk} for text_chunk in response.chunks]
    for index, (call_id, name, arguments) in enumerate(response.calls):
        deltas.append({"tool_calls": [{"index": index, **build_tool_call(call_id, name, "")}]})
        for text_chunk in (arguments[:4], arguments[4:]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": text_chunk}}]})
    usage = [{**build_chunk({}), "choices": [], "usage": USAGE}] if response.has_usage else []
    return [*map(build_chunk, deltas), build_chunk({}, get_finish_reason(response)), *usage, "[DONE]"]


def build_error(status, message):
    code = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}.get(status)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def build_stream_error(message):
    return build_error(500, message)
