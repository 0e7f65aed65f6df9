"""Anthropic's Messages API."""

import json

NAME = "claude-sonnet-4-6"
BASE_PATH = ""
PATH = "/v1/messages"
KEY_HEADER = "authorization"
# input_tokens excludes cache reads and cache writes.
INPUT = {"input_tokens": 60, "cache_read_input_tokens": 30, "cache_creation_input_tokens": 10}
OUTPUT = {"output_tokens": 20, "output_tokens_details": {"thinking_tokens": 8}}
ZERO_USAGE = {"input_tokens": 0, "output_tokens": 0}
HEAD = {"id": "response-1", "type": "message", "role": "assistant", "model": "served-model", "stop_sequence": None}


def get_stop_reason(response):
    usual = "tool_use" if response.calls else "end_turn"
    return {"stop": usual, "length": "max_tokens", "refusal": "refusal"}[response.finish]


def build_body(response):
    blocks = (
        [{"type": "thinking", "thinking": response.thought, "signature": response.signature}]
        if response.thought
        else []
    )
    if response.chunks:
        blocks.append({"type": "text", "text": "".join(response.chunks)})
    blocks += [
        {"type": "tool_use", "id": i, "name": name, "input": json.loads(args)} for i, name, args in response.calls
    ]
    usage = INPUT | OUTPUT if response.has_usage else ZERO_USAGE
    return {**HEAD, "content": blocks, "stop_reason": get_stop_reason(response), "usage": usage}


def iterate_blocks(response):
    if response.thought:
        thinking = {"type": "thinking_delta", "thinking": response.thought}
        signature = {"type": "signature_delta", "signature": response.signature}
        yield {"type": "thinking", "thinking": "", "signature": ""}, [thinking, signature]
    if response.chunks:
        yield (
            {"type": "text", "text": ""},
            [{"type": "text_delta", "text": text_chunk} for text_chunk in response.chunks],
        )
    for call_id, name, args in response.calls:
        deltas = [{"type": "input_json_delta", "partial_json": text_chunk} for text_chunk in ("", args[:4], args[4:])]
        yield {"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas


def build_events(response):
    first, last = (INPUT | {"output_tokens": 1}, OUTPUT) if response.has_usage else (ZERO_USAGE, ZERO_USAGE)
    events = [
        {"type": "message_start", "message": {**HEAD, "content": [], "stop_reason": None, "usage": first}},
        {"type": "ping"},
    ]
    for index, (block, deltas) in enumerate(iterate_blocks(response)):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": get_stop_reason(response), "stop_sequence": None}
    return [*events, {"type": "message_delta", "delta": ending, "usage": last}, {"type": "message_stop"}]


def build_error(status, message):
    error_types = {
        400: "invalid_request_error",
        401: "authentication_error",
        404: "not_found_error",
        429: "rate_limit_error",
        529: "overloaded_error",
    }
    return {"type": "error", "error": {"type": error_types.get(status, "api_error"), "message": message}}


def build_stream_error(message):
    return build_error(529, message)
