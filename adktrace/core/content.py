"""Messages and their parts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from adktrace.core.frozen_dataclasses import optimize_init
from adktrace.core.immutable import EMPTY, FrozenDict, freeze


@dataclass(frozen=True, slots=True, init=False)
class Blob:
    """Binary data with a media type.

    Attributes:
        data: The bytes. A `bytearray` or `memoryview` is copied.
        mime_type: The media type. The default is "application/octet-stream".
        name: The file name, if any.

    Raises:
        TypeError: If `data` is not bytes-like.
    """

    data: bytes = field(repr=False)
    mime_type: str
    name: str | None

    def __init__(self, data: bytes, mime_type: str | None = None, name: str | None = None) -> None:
        if isinstance(data, str):
            raise TypeError("data must be bytes, got str. For text, use text.encode() or Part(text=...).")
        object.__setattr__(self, "data", data if type(data) is bytes else bytes(memoryview(data)))
        # Web frameworks pass None for an upload without a content type.
        object.__setattr__(self, "mime_type", mime_type or "application/octet-stream")
        object.__setattr__(self, "name", name)


@dataclass(frozen=True, slots=True)
class FunctionCall:
    """A model's request to call a tool.

    Attributes:
        name: The tool name.
        args: The arguments, as frozen JSON.
        id: The call id, which the `FunctionResponse` repeats.
        malformed_args: The raw arguments, if they were not a JSON object.
    """

    name: str
    args: Mapping[str, Any] = field(default_factory=lambda: EMPTY)
    id: str = ""
    malformed_args: str | None = None

    def __post_init__(self) -> None:
        if type(self.args) is not FrozenDict:
            object.__setattr__(self, "args", freeze(self.args))


@optimize_init
@dataclass(frozen=True, slots=True)
class FunctionResponse:
    """The result of a tool call.

    Attributes:
        name: The tool name.
        response: The result, as frozen JSON.
        id: The id of the `FunctionCall`.
    """

    name: str
    response: Mapping[str, Any]
    id: str = ""

    def __post_init__(self) -> None:
        if type(self.response) is not FrozenDict:
            object.__setattr__(self, "response", freeze(self.response))


@optimize_init
@dataclass(frozen=True, slots=True)
class Part:
    """One element of a message: text, binary data, a tool call or a tool result.

    Attributes:
        text: The text.
        inline_data: The binary data.
        function_call: The tool call.
        function_response: The tool result.
        thought: True if `text` is the model's reasoning and not part of its response text.
        provider_data: JSON that must be sent back to the provider unchanged, such as a thinking signature.

    Raises:
        TypeError: If `text` is not a str, or `inline_data` is not a `Blob`.
    """

    text: str | None = None
    inline_data: Blob | None = None
    function_call: FunctionCall | None = None
    function_response: FunctionResponse | None = None
    thought: bool = False
    provider_data: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.text is not None and not isinstance(self.text, str):
            raise TypeError(
                f"text must be a str or None, got {type(self.text).__name__}. "
                "For JSON, use json.dumps. For a file, use Part(inline_data=Blob(data, mime_type))."
            )
        if self.inline_data is not None and not isinstance(self.inline_data, Blob):
            raise TypeError(f"inline_data must be a Blob(data, mime_type), got {type(self.inline_data).__name__}.")
        if self.provider_data is not None:
            object.__setattr__(self, "provider_data", freeze(self.provider_data))

    @property
    def size(self) -> int:
        """The size in bytes of `inline_data`, or of `text` encoded as UTF-8."""
        if self.inline_data is not None:
            return len(self.inline_data.data)
        text = self.text or ""
        return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))

    @property
    def mime_type(self) -> str:
        """The media type of `inline_data`, or "text/plain" without it."""
        return "text/plain" if self.inline_data is None else self.inline_data.mime_type

    def as_bytes(self) -> bytes:
        """Convert the part to bytes.

        Returns:
            The bytes of `inline_data`, or `text` encoded as UTF-8.
        """
        return (self.text or "").encode(errors="surrogatepass") if self.inline_data is None else self.inline_data.data

    def as_text(self) -> str:
        """Convert the part to text.

        Returns:
            `inline_data` decoded as UTF-8 without a byte order mark, or `text`.

        Raises:
            UnicodeDecodeError: If `inline_data` is not valid UTF-8.
        """
        return (self.text or "") if self.inline_data is None else self.inline_data.data.decode("utf-8-sig")


@optimize_init
@dataclass(frozen=True, slots=True)
class Content:
    """One message of a conversation.

    Attributes:
        role: "user", "model" or "tool".
        parts: The parts, stored as a tuple.

    Raises:
        TypeError: If an item of `parts` is not a `Part`, or a message without parts has an unknown `role`.
    """

    role: str = "user"
    parts: Sequence[Part] = ()

    def __post_init__(self) -> None:
        parts = self.parts
        if type(parts) is not tuple:
            parts = tuple(parts) if isinstance(parts, Iterable) else (parts,)
            object.__setattr__(self, "parts", parts)
        for part in parts:
            if not isinstance(part, Part):
                raise TypeError(
                    f"parts must be a list such as [Part(text=...)], got an item of type {type(part).__name__}."
                )
        if not parts and self.role not in ("user", "model", "tool"):
            # The value is not quoted, because it is usually the text of a message.
            raise TypeError(
                'role, the first argument, must be "user", "model" or "tool". '
                'Write Content(role="user", parts=[Part(text=...)]).'
            )

    @property
    def text(self) -> str:
        """The concatenated text of the parts, excluding reasoning."""
        return "".join([part.text for part in self.parts if part.text and not part.thought])

    @property
    def function_calls(self) -> list[FunctionCall]:
        """The tool calls in `parts`, in order."""
        return [part.function_call for part in self.parts if part.function_call is not None]

    @property
    def function_responses(self) -> list[FunctionResponse]:
        """The tool results in `parts`, in order."""
        return [part.function_response for part in self.parts if part.function_response is not None]
