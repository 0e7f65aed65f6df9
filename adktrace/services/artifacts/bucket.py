"""The object backend for S3 and GCS, which requires the object-store extra."""

import os
from contextlib import suppress
from functools import cache
from io import BytesIO
from typing import Any

try:
    from obstore.exceptions import AlreadyExistsError, GenericError
    from obstore.store import from_url
except ModuleNotFoundError as error:
    raise ImportError(
        'S3 and GCS require the object-store extra. Install it with: pip install "adktrace[object-store]"'
    ) from error

_CHUNK_BYTES = 8 * 1024 * 1024

_get_first_request_pid = cache(os.getpid)


class BucketBackend:
    """An ObjectBackend in the bucket at `url`. `options` are passed to obstore."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._client = from_url(url, **options)

    @property
    def _store(self) -> Any:
        # obstore starts its threads on the first request. A forked child does not inherit them, and would hang.
        if _get_first_request_pid() != os.getpid():
            raise RuntimeError(
                "S3 and GCS cannot be used in a process that was forked after its parent's first request. "
                'Fork before the first request, or use multiprocessing.get_context("spawn").'
            )
        return self._client

    def read_object(self, path: str) -> bytes | None:
        """Return the content of `path`, or None. Raise FileNotFoundError if the bucket does not exist."""
        try:
            # Streamed in chunks, so that only one copy of a large object is in memory.
            buffer = BytesIO()
            buffer.writelines(self._store.get(path).stream(_CHUNK_BYTES))
        except FileNotFoundError as error:
            if "<Code>NoSuchBucket</Code>" in str(error):
                raise FileNotFoundError(
                    "The bucket in folder_or_url does not exist. Create it, or correct the URL."
                ) from error
            return None
        return buffer.getvalue()

    def has_object(self, path: str) -> bool:
        """Return whether `path` exists."""
        try:
            self._store.head(path)
        except FileNotFoundError:
            return False
        return True

    def write_object(self, path: str, data: bytes) -> None:
        """Upload `data` to `path`, in several parts if it is large."""
        self._store.put(path, data, chunk_size=_CHUNK_BYTES, max_concurrency=3)

    def write_if_absent(self, path: str, data: bytes) -> bool:
        """Create `path` with a conditional write. Return False if it already exists."""
        try:
            self._store.put(path, data, mode="create")
        except AlreadyExistsError:
            return False
        except GenericError:
            # obstore does not retry a conditional write that timed out, although the server may have stored it.
            if not self.has_object(path):
                raise
            return False
        return True

    def list_paths(self, prefix: str) -> list[str]:
        """Return the paths of the objects under `prefix`."""
        return [entry["path"] for entry in self._store.list(prefix).collect()]

    def delete_object(self, path: str) -> None:
        """Delete `path` if it exists."""
        with suppress(FileNotFoundError):
            self._store.delete(path)

    def delete_prefix(self, prefix: str) -> None:
        """Delete the objects under `prefix`."""
        # On GCS, a batch stops at the first object that a concurrent delete has already removed.
        while paths := self.list_paths(prefix):
            with suppress(FileNotFoundError):
                self._store.delete(paths)
                return
