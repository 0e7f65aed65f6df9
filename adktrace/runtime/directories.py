"""The directories in which sessions store files."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from threading import Lock

lazy from platformdirs import user_data_path

from adktrace.services.path_segments import encode_segment
from adktrace.services.types import SessionKey, SessionService

_temporary_roots: weakref.WeakKeyDictionary[SessionService, Path] = weakref.WeakKeyDictionary()
_lock = Lock()


class SessionDirectories:
    """Maps each session to a private directory.

    Args:
        root: The parent of all session directories. The default is the user's data directory if `sessions` is
            durable, and otherwise a temporary directory with the lifetime of `sessions`.
        sessions: The runner's session service.
    """

    def __init__(self, root: str | os.PathLike[str] | None, sessions: SessionService) -> None:
        self._configured_root = Path(root).expanduser().resolve() if root else None
        self._sessions = sessions

    def get_path(self, session_key: SessionKey) -> Path:
        """Return the directory of `session_key` without creating it."""
        return self._resolve_root().joinpath(*map(encode_segment, session_key))

    def create_directory(self, session_key: SessionKey) -> Path:
        """Return the directory of `session_key`, creating it with mode 0o700 if it does not exist."""
        path = self.get_path(session_key)
        if not path.is_dir():
            # `parents=True` ignores the mode, so each level from the root down is created separately.
            for directory in (*reversed(path.parents[: len(session_key)]), path):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return path

    def delete_user_directory(self, app_name: str, user_id: str) -> None:
        """Delete the directories of all of the user's sessions. Symbolic links are deleted and not followed."""
        path = self.get_path(SessionKey(app_name, user_id, "")).parent
        for parent, directory_names, _ in path.walk():
            for name in directory_names:
                with suppress(OSError):  # A tool may have made a directory read-only. `rmtree` reports any failure.
                    (parent / name).chmod(0o700)
        with suppress(FileNotFoundError):
            shutil.rmtree(path)

    def _resolve_root(self) -> Path:
        if self._configured_root is not None:
            return self._configured_root
        if self._sessions.durable:
            return user_data_path("adktrace").resolve() / "files"
        with _lock:
            if self._sessions not in _temporary_roots:
                root = _temporary_roots[self._sessions] = Path(tempfile.mkdtemp(prefix="adktrace-")).resolve()
                weakref.finalize(self._sessions, _remove_temporary_root, root, os.getpid())
            return _temporary_roots[self._sessions]


def _remove_temporary_root(root: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        shutil.rmtree(root, ignore_errors=True)
