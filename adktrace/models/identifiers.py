"""Tool call ids and tool names that the target API accepts, whichever provider generated them."""

import re
from collections import defaultdict, deque
from functools import lru_cache
from hashlib import sha256

from adktrace.models.providers import Api

_PORTABLE_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


class CallIdMapper:
    """Deterministically replaces call ids that are empty, duplicated or, if `strict`, not portable."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._used_ids: set[str] = set()
        self._pending_ids: defaultdict[str, deque[str]] = defaultdict(deque)

    def start_message(self) -> None:
        """Start a model message, discarding the calls that have no result."""
        self._pending_ids.clear()

    def map_call_id(self, original_id: str) -> str:
        """Return the unique id to send for the call with `original_id`."""
        mapped_id, number = original_id, len(self._used_ids)
        while (
            not mapped_id
            or mapped_id in self._used_ids
            or (self._strict and not _PORTABLE_CALL_ID.fullmatch(mapped_id))
        ):
            mapped_id, number = f"call_{number}", number + 1
        self._used_ids.add(mapped_id)
        self._pending_ids[original_id].append(mapped_id)
        return mapped_id

    def map_result_id(self, original_id: str) -> str:
        """Return the id that was sent for the oldest pending call with `original_id`."""
        pending_ids = self._pending_ids[original_id]
        return pending_ids.popleft() if pending_ids else original_id


_GEMINI_TOOL_NAME = re.compile(r"[A-Za-z_][\w.:-]{0,63}", re.ASCII)
_DEFAULT_TOOL_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)


@lru_cache(1024)
def to_tool_name(name: str, api: Api) -> str:
    """Return `name` if `api` accepts it, otherwise a sanitized name with a hash suffix.

    An invalid name that a model generated stays in the history, and would fail every later call.
    """
    if (_GEMINI_TOOL_NAME if api == "gemini" else _DEFAULT_TOOL_NAME).fullmatch(name):
        return name
    sanitized_name = re.sub(r"[^\w-]|^(?=[\d-])", "_", name, flags=re.ASCII)
    return f"{sanitized_name[:55]}_{sha256(name.encode(errors='surrogatepass')).hexdigest()[:8]}"
