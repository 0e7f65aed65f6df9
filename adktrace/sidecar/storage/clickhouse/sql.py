"""Turns template strings into SQL in which every interpolated value is a bound parameter."""

from collections.abc import Iterable, Iterator
from string.templatelib import Template
from typing import Any

MINUTE_NS = 60 * 10**9
BUCKETS_PER_MINUTE = 256

_TYPE_NAMES = {str: "String", bytes: "String", int: "Int64", float: "Float64", list: "Array(String)"}
# ClickHouse limits an HTTP form field to 128 KiB, and an escaped byte takes four characters.
_MAX_CHUNK_BYTES = 30_000


def bind_parameters(query: Template) -> tuple[str, dict[str, Any]]:
    """Return the SQL of `query` and its parameters. A nested Template is SQL, and a format spec is a type name."""
    parameters: dict[str, Any] = {}

    def render_part(part: Any) -> str:
        if isinstance(part, str):
            return part
        if isinstance(part.value, Template):
            return "".join(map(render_part, part.value))
        name = f"p{len(parameters)}"
        parameters[name] = _encode_text(part.value)
        return f"{{{name}:{part.format_spec or _TYPE_NAMES[type(part.value)]}}}"

    return "".join(map(render_part, query)), parameters


def join_sql(separator: str, parts: Iterable[Template]) -> Template:
    """Concatenate `parts` with the SQL text `separator` between them."""
    joined = t""
    for index, part in enumerate(parts):
        joined += Template(separator) + part if index else part
    return joined


def match_all(conditions: Iterable[Template]) -> Template:
    """Return the conjunction of `conditions`, without those that interpolate None."""
    return join_sql(" AND ", [t"1", *(t"({part})" for part in conditions if None not in part.values)])


def match_ids(ids: Iterable[str | bytes], bucket_condition: Template = t"1") -> Template:
    """Return a condition for the buckets that may have a row with one of `ids`. The caller must compare the ids."""
    return t"bucket IN (SELECT bucket FROM id_index WHERE key IN ({select_keys(ids)}) AND {bucket_condition})"


def select_keys(ids: Iterable[str | bytes]) -> Template:
    """Return a query for the keys under which `id_index` has `ids`."""
    return t"SELECT bitShiftRight(cityHash64(arrayJoin({list(ids)})), 24)"


def match_minutes(first_ns: int, last_ns: int) -> Template:
    """Return a condition for the buckets of the rows that start from `first_ns` through `last_ns`."""
    first_bucket, end_bucket = (
        minute * BUCKETS_PER_MINUTE for minute in (first_ns // MINUTE_NS, last_ns // MINUTE_NS + 1)
    )
    return t"bucket >= {first_bucket} AND bucket < {end_bucket}"


def split_into_chunks[T: str | bytes](ids: Iterable[T]) -> Iterator[list[T]]:
    """Yield `ids` in lists that are small enough for one parameter."""
    chunk: list[T] = []
    size_bytes = 0
    for id in ids:
        id_bytes = 1 + len(id.encode(errors="replace") if isinstance(id, str) else id)
        if chunk and size_bytes + id_bytes > _MAX_CHUNK_BYTES:
            yield chunk
            chunk, size_bytes = [], 0
        chunk.append(id)
        size_bytes += id_bytes
    if chunk:
        yield chunk


def _encode_text(value: Any) -> Any:
    """Pass text with control characters or surrogates as bytes, of which the client escapes every one."""
    if type(value) is list:
        return list(map(_encode_text, value))
    return value.encode(errors="replace") if isinstance(value, str) and not value.isprintable() else value
