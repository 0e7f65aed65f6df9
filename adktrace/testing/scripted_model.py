"""A model that returns scripted responses."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from threading import Lock
from time import perf_counter
from typing import Any, TypedDict, Unpack
from weakref import WeakKeyDictionary

from adktrace.core.content import Content, FunctionCall, Part
from adktrace.core.model import ModelRequest, ModelResponse, TextSink, Usage
from adktrace.runtime.turn import Turn, current_turn
from adktrace.runtime.validation import to_list

MAX_REPEATED_REQUESTS = 100

_WORD = re.compile(r"\S+\s*|\s+")


@dataclass(frozen=True, slots=True)
class ScriptedResponse:
    """One scripted response or exception."""

    parts: Sequence[Part] = ()
    usage: Usage | None = None
    finish_reason: str | None = None
    delay: float = 0.0
    error: BaseException | type[BaseException] | None = None


class ResponseOptions(TypedDict, total=False):
    """The keyword arguments of `say`, `call` and `calls`."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    cache_write_1h_tokens: int
    input_audio_tokens: int
    output_audio_tokens: int
    cache_audio_read_tokens: int
    input_image_tokens: int
    output_image_tokens: int
    cache_image_read_tokens: int
    input_video_tokens: int
    output_video_tokens: int
    web_searches: int
    finish_reason: str
    delay: float
    """Seconds before the response starts."""


def _create_response(parts: Iterable[Part], finish_reason: str, delay: float = 0.0, **tokens: int) -> ScriptedResponse:
    return ScriptedResponse(tuple(parts), Usage(**tokens), finish_reason, delay)


def say(text: str, **options: Unpack[ResponseOptions]) -> ScriptedResponse:
    """Script a text response. It is streamed one word at a time.

    Args:
        text: The response text.
        **options: `delay` in seconds, `finish_reason`, and the token counts of `Usage`.

    Returns:
        An entry for the script of a `ScriptedModel`.
    """
    settings: dict[str, Any] = {"finish_reason": "stop", **options}
    return _create_response([Part(text)], **settings)


def call(
    name: str, args: Mapping[str, Any] | str | None = None, **options: Unpack[ResponseOptions]
) -> ScriptedResponse:
    """Script a response with one tool call.

    Args:
        name: The tool name.
        args: The arguments. A str simulates malformed JSON.
        **options: `delay` in seconds, `finish_reason`, and the token counts of `Usage`.

    Returns:
        An entry for the script of a `ScriptedModel`.
    """
    return calls([(name, args)], **options)


def calls(
    requested: Iterable[tuple[str, Mapping[str, Any] | str | None]], **options: Unpack[ResponseOptions]
) -> ScriptedResponse:
    """Script a response with several tool calls.

    Args:
        requested: The `(name, args)` pair of each call, as for `call`.
        **options: `delay` in seconds, `finish_reason`, and the token counts of `Usage`.

    Returns:
        An entry for the script of a `ScriptedModel`.
    """
    function_calls = [
        FunctionCall(name, malformed_args=args) if isinstance(args, str) else FunctionCall(name, args or {})
        for name, args in requested
    ]
    settings: dict[str, Any] = {"finish_reason": "tool_call", **options}
    return _create_response([Part(function_call=function_call) for function_call in function_calls], **settings)


def fail(exception: BaseException | type[BaseException], *, delay: float = 0.0) -> ScriptedResponse:
    """Script a failed model call.

    Args:
        exception: The exception or exception class to raise. Only a `ModelError` causes a retry or a fallback.
        delay: The seconds before it is raised.

    Returns:
        An entry for the script of a `ScriptedModel`.

    Raises:
        TypeError: If `exception` is neither an exception nor a class.
    """
    if not isinstance(exception, BaseException | type):
        raise TypeError(
            f"exception must be an exception or an exception class, got {type(exception).__name__}. "
            'Write fail(ModelError("Overloaded.")).'
        )
    return ScriptedResponse(error=exception, delay=delay)


class ScriptedModel:
    """A model that returns the responses of a script in order.

    Args:
        script: Results of `say`, `call`, `calls` and `fail`.
        repeat: Whether the script restarts after its last response. Concurrent turns then iterate it independently.
        name: The model name in steps and spans.
        provider: The provider name in steps and spans.

    Attributes:
        requests: The requests received, oldest first. With `repeat=True`, only the last 100.

    Raises:
        TypeError: If `script` contains another type.
    """

    def __init__(
        self,
        script: Iterable[ScriptedResponse],
        repeat: bool = False,
        *,
        name: str = "scripted",
        provider: str = "scripted",
    ) -> None:
        self.name = name
        self.provider = provider
        self.requests: list[ModelRequest] = []
        self._script = to_list("script", script)
        for response in self._script:
            if not isinstance(response, ScriptedResponse):
                raise TypeError(
                    "script must contain only say(...), call(...), calls(...) and fail(...) from adktrace.testing, "
                    f"got {type(response).__name__}."
                )
        self._repeat = repeat and bool(self._script)
        self._lock = Lock()
        self._response_count = self._shared_index = 0
        self._shared_index_owner: Turn | None = None
        self._indexes_by_turn: WeakKeyDictionary[Turn, int] = WeakKeyDictionary()

    async def generate(self, request: ModelRequest, on_text: TextSink | None = None) -> ModelResponse:
        """Record `request` and return the next scripted response, or raise the next scripted exception.

        Args:
            request: The request to append to `requests`.
            on_text: If not None, it is awaited with each word of the response text.

        Returns:
            The response, with generated response and tool call ids.

        Raises:
            RuntimeError: If the script is exhausted.
        """
        start_time, time_to_first_chunk = perf_counter(), None
        with self._lock:
            self.requests.append(request)
            if self._repeat:
                del self.requests[:-MAX_REPEATED_REQUESTS]
            response = self._take_next_response()
            response_number = self._response_count = self._response_count + 1
        if response.delay:
            await asyncio.sleep(response.delay)
        if response.error is not None:
            # A repeated exception would otherwise accumulate every earlier traceback.
            raise response.error.with_traceback(None) if isinstance(response.error, BaseException) else response.error
        parts = response.parts
        if parts and parts[0].function_call is not None:
            parts = tuple(
                [_assign_call_id(part, f"call_{response_number}_{index}") for index, part in enumerate(parts)]
            )
        content = Content("model", parts)
        if on_text is not None:
            time_to_first_chunk = perf_counter() - start_time
            for word in _WORD.findall(content.text):
                await on_text(word)
        return ModelResponse(
            content,
            response.usage,
            response.finish_reason,
            f"response_{response_number}",
            self.name,
            time_to_first_chunk,
        )

    def _take_next_response(self) -> ScriptedResponse:
        turn = current_turn.get() if self._repeat else None
        if turn is not None and turn is not self._shared_index_owner:
            indexes_by_turn = self._indexes_by_turn
            if (indexes_by_turn and turn in indexes_by_turn) or (
                self._shared_index_owner is not None and not self._shared_index_owner.ended
            ):
                index = indexes_by_turn.get(turn, 0)
                indexes_by_turn[turn] = (index + 1) % len(self._script)
                return self._script[index]
            self._shared_index_owner = turn
        index = self._shared_index
        if index >= len(self._script):
            raise RuntimeError(f"script is exhausted after {index} responses. Add responses, or pass repeat=True.")
        self._shared_index = (index + 1) % len(self._script) if self._repeat else index + 1
        return self._script[index]


def _assign_call_id(part: Part, call_id: str) -> Part:
    function_call = part.function_call
    return (
        part
        if function_call is None
        else Part(
            None, None, FunctionCall(function_call.name, function_call.args, call_id, function_call.malformed_args)
        )
    )
