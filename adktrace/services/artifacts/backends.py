"""The object backend protocol, and its implementation for a local directory."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from errno import ENOENT, ENOTEMPTY
from pathlib import Path
from typing import Protocol

from adktrace.core.ids import generate_id

ROOT_PREFIX = "adktrace-artifacts"

_MAX_CREATE_ATTEMPTS = 20


class ObjectBackend(Protocol):
    """Blocking access to objects in a directory, S3 or GCS. A write returns only after it is durable."""

    def read_object(self, path: str) -> bytes | None:
        """Return the content of `path`, or None if it does not exist."""

    def has_object(self, path: str) -> bool:
        """Return whether `path` exists."""

    def write_object(self, path: str, data: bytes) -> None:
        """Write `data` to `path`. This need not be atomic, so no reader may know `path` yet."""

    def write_if_absent(self, path: str, data: bytes) -> bool:
        """Create `path` with `data` atomically. Return False if it already exists."""

    def list_paths(self, prefix: str) -> list[str]:
        """Return the paths of the objects under `prefix`."""

    def delete_object(self, path: str) -> None:
        """Delete `path` if it exists."""

    def delete_prefix(self, prefix: str) -> None:
        """Delete the objects under `prefix`."""


class DirectoryBackend:
    """An ObjectBackend in `directory`. obstore's LocalStore does not call fsync and is not fork-safe."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        directory.mkdir(0o700, parents=True, exist_ok=True)
        # Owner-only, even if `directory` already exists with wider permissions.
        (directory / ROOT_PREFIX).mkdir(0o700, exist_ok=True)

    def read_object(self, path: str) -> bytes | None:
        """Return the content of the file `path`, or None if it does not exist."""
        try:
            return (self._directory / path).read_bytes()
        except FileNotFoundError:
            return None

    def has_object(self, path: str) -> bool:
        """Return whether the file `path` exists."""
        return (self._directory / path).exists()

    def write_object(self, path: str, data: bytes) -> None:
        """Write `data` to the file `path` and sync it to disk."""
        self._create_file(path, lambda file: _write_and_sync(file, data))

    def write_if_absent(self, path: str, data: bytes) -> bool:
        """Create the file `path` atomically with a hard link. Return False if it already exists."""

        def publish_file(file: Path) -> None:
            # The data is synced before it is linked, so even a power failure cannot leave a partial version.
            temporary_file = file.with_name(f".draft-{generate_id()}")
            try:
                _write_and_sync(temporary_file, data)
                file.hardlink_to(temporary_file)
            finally:
                temporary_file.unlink(missing_ok=True)

        try:
            self._create_file(path, publish_file)
        except FileExistsError:
            return False
        return True

    def list_paths(self, prefix: str) -> list[str]:
        """Return the paths in the directory `prefix`, except hidden files: temporary files and file manager data."""
        return [f"{prefix}/{file.name}" for file in self._list_files(prefix) if not file.name.startswith(".")]

    def delete_object(self, path: str) -> None:
        """Delete the file `path` durably, if it exists."""
        (self._directory / path).unlink(missing_ok=True)
        self._sync_parent_directories(path)

    def delete_prefix(self, prefix: str) -> None:
        """Delete the directory `prefix` recursively and durably."""

        def ignore_concurrent_change(function: object, path: str, error: BaseException) -> None:
            if not (isinstance(error, OSError) and error.errno in (ENOENT, ENOTEMPTY)):
                raise error

        shutil.rmtree(self._directory / prefix, onexc=ignore_concurrent_change)
        self._sync_parent_directories(prefix)

    def _list_files(self, prefix: str) -> list[Path]:
        try:
            return list((self._directory / prefix).iterdir())
        except FileNotFoundError:
            return []

    def _create_file(self, path: str, write_file: Callable[[Path], None]) -> None:
        file = self._directory / path
        for remaining_attempts in reversed(range(_MAX_CREATE_ATTEMPTS)):
            try:
                with suppress(FileExistsError):
                    file.parent.mkdir(parents=True)
                write_file(file)
                break
            except FileNotFoundError:  # A concurrent delete removed the directory.
                if not remaining_attempts:
                    raise
        self._sync_parent_directories(path)

    def _sync_parent_directories(self, path: str) -> None:
        if os.name != "posix":
            return
        with suppress(FileNotFoundError):
            for parent in Path(path).parents:
                descriptor = os.open(self._directory / parent, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


def _write_and_sync(file: Path, data: bytes) -> None:
    with file.open("wb") as output:
        output.write(data)
        output.flush()
        os.fsync(output.fileno())
