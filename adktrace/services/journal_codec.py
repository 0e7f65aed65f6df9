"""The stored format of journal entries: JSON in which a value that is already stored is a reference.

A value other than a scalar or a list is an object with one of the keys "ref", "text", "json", "bytes", "map" and
"type". If it also has an "id", later values of the same part may reference it. A value inside an event has the id
"EVENT_ID:INDEX".
"""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from compression import zstd
from itertools import count
from typing import Any

from adktrace.core.content import Blob, Content, FunctionCall, FunctionResponse, Part
from adktrace.core.events import Event
from adktrace.core.immutable import EMPTY, FrozenDict, FrozenList, freeze
from adktrace.core.model import GenerationConfig, ModelResponse, ToolDeclaration, Usage
from adktrace.services import journal
from adktrace.services.journal import JournalEntry
from adktrace.services.memory.base import Memory
from adktrace.services.serialization import decode_json, encode_json, get_non_default_fields
from adktrace.services.state_merge import SHARED_PREFIXES

_MAX_INLINE_TEXT_LENGTH = 64
_MIN_COMPRESSED_BYTES = 2048
_RECORD_TYPES: dict[str, type] = {
    record_type.__name__: record_type
    for record_type in (
        *(Blob, Content, Event, FunctionCall, FunctionResponse, Part),
        *(GenerationConfig, Memory, ModelResponse, ToolDeclaration, Usage),
        *(journal.PartStart, journal.TurnInput, journal.PartEnd, journal.ErrorRecord, journal.StateWrites),
        *(journal.RequestRecord, journal.ModelRecord, journal.CallbackRecord, journal.PermissionRecord),
        *(journal.ToolRecord, journal.ToolOutput),
    )
}
_SHARED_TYPES = (Part, ToolDeclaration, journal.RequestRecord, FrozenDict, FrozenList, dict, str)


def _iterate_event_values(event: Event) -> Iterator[tuple[str, Any]]:
    """Yield the id and value of everything in `event` that an entry may reference."""
    for index, part in enumerate(event.content.parts if event.content else ()):
        yield f"{event.id}:{index}", part
        if part.function_response is not None:
            yield f"{event.id}:{index}:response", part.function_response.response
    for key, value in (event.state_delta or EMPTY).items():
        if not key.startswith(SHARED_PREFIXES):  # A merge may replace the stored value.
            yield f"{event.id}:state:{key}", value


class JournalEncoder:
    """Encodes the batches of one part. Each batch must be stored before the next is encoded, or `reset` be called."""

    def __init__(self) -> None:
        # Each object is retained, so that its `id()` is not reused.
        self._references: dict[int | str, tuple[str, Any]] = {}
        self._ids = count()

    def reset(self) -> None:
        """Reference nothing from earlier batches."""
        self._references.clear()

    def encode_batch(self, entries: Sequence[JournalEntry], event: Event | None, writer_id: str) -> bytes:
        """Serialize `entries`, which are stored with `event`. `writer_id` makes the batches of two writers differ."""
        for value_id, value in _iterate_event_values(event) if event else ():
            self._references[_get_identity(value)] = value_id, value
        body = encode_json([writer_id, *[[kind, key, self._encode_value(value)] for kind, key, value in entries]])
        return zstd.compress(body) if len(body) >= _MIN_COMPRESSED_BYTES else body

    def _encode_value(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, str) and len(value) <= _MAX_INLINE_TEXT_LENGTH:
            return value
        if type(value) in (tuple, list):
            return [self._encode_value(item) for item in value]
        if not isinstance(value, _SHARED_TYPES):
            return self._encode_object(value)
        if reference := self._references.get(identity := _get_identity(value)):
            return {"ref": reference[0]}
        value_id = str(next(self._ids))
        self._references[identity] = value_id, value
        return self._encode_object(value) | {"id": value_id}

    def _encode_object(self, value: Any) -> dict[str, Any]:
        if isinstance(value, FrozenDict | FrozenList):
            return {"json": value}
        if isinstance(value, str):
            return {"text": value}
        if isinstance(value, bytes):
            return {"bytes": b64encode(value).decode()}
        if isinstance(value, Mapping):
            return {"map": {str(key): self._encode_value(item) for key, item in value.items()}}
        for record_type in type(value).__mro__:
            if _RECORD_TYPES.get(record_type.__name__) is record_type:
                fields = get_non_default_fields(value, record_type)
                return {"type": record_type.__name__, "fields": {k: self._encode_value(v) for k, v in fields.items()}}
        # A callback or a custom model may have supplied any object, and recording it must not fail the turn.
        return {"text": f"<{type(value).__name__}>"}


def _get_identity(value: Any) -> int | str:
    return value if isinstance(value, str) else id(value)


def decode_batches(bodies: Iterable[bytes], events: Iterable[Event]) -> list[JournalEntry]:
    """Deserialize the batches of one turn, in order. `events` must include the turn's events."""
    values = {value_id: value for event in events for value_id, value in _iterate_event_values(event)}

    def decode_value(encoded: Any) -> Any:
        match encoded:
            case list():
                return tuple(map(decode_value, encoded))
            case {"ref": value_id}:
                return values[value_id]
            case {"text": value}:
                pass
            case {"json": item}:
                value = freeze(item)
            case {"bytes": text}:
                value = b64decode(text)
            case {"map": items}:
                value = {key: decode_value(item) for key, item in items.items()}
            case {"type": name, "fields": fields}:
                value = _RECORD_TYPES[name](**{key: decode_value(item) for key, item in fields.items()})
            case _:
                return encoded
        if "id" in encoded:
            values[encoded["id"]] = value
        return value

    return [
        (kind, key, decode_value(value))
        for body in bodies
        for kind, key, value in decode_json(body if body.startswith(b"[") else zstd.decompress(body))[1:]
    ]
