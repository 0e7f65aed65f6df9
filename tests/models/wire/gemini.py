"""Gemini's generateContent API."""

import json

NAME = "gemini-2.5-flash"
BASE_PATH = ""
PATH = "/v1beta/models/gemini-2.5-flash:"
KEY_HEADER = "x-goog-api-key"
# Its candidatesTokenCount excludes reasoning tokens.
USAGE = {
    "promptTokenCount": 100,
    "cachedContentTokenCount": 30,
    "candidatesTokenCount": 12,
    "thoughtsTokenCount": 8,
    "totalTokenCount": 120,
}
HEAD = {"responseId": "response-1", "modelVersion": "served-model"}


def build_parts(response, chunks):
    content_parts = [{"text": text_chunk} for text_chunk in chunks]
    content_parts += [
        {"functionCall": {"id": i, "name": name, "args": json.loads(args)}} for i, name, args in response.calls
    ]
    if response.signature:
        content_parts[-len(response.calls) or -1]["thoughtSignature"] = response.signature
    return [{"text": response.thought, "thought": True}, *content_parts] if response.thought else content_parts


def build_chunk(parts, usage=None, **candidate):
    body = {**HEAD, "candidates": [{"index": 0, "content": {"role": "model", "parts": parts}, **candidate}]}
    return {**body, "usageMetadata": usage} if usage else body


def build_last_chunk(response, parts):
    reason = {"stop": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}[response.finish]
    return build_chunk(parts, response.has_usage and USAGE, finishReason=reason)


def build_body(response):
    return build_last_chunk(response, build_parts(response, ["".join(response.chunks)] if response.chunks else []))


def build_events(response):
    all_parts = build_parts(response, response.chunks)
    partial_usage = response.has_usage and {"promptTokenCount": 100, "totalTokenCount": 100}
    return [
        *(build_chunk([part], partial_usage) for part in all_parts[:-1]),
        build_last_chunk(response, all_parts[-1:]),
    ]


def build_error(status, message):
    names = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED"}
    return {"error": {"code": status, "message": message, "status": names.get(status, "UNAVAILABLE")}}


def build_stream_error(message):
    return build_error(503, message)
