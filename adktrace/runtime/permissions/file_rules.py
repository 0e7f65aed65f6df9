"""Resolves the paths of file requests and matches them against file rules."""

import os
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import get_args

from adktrace.core.permissions import FileAccess, FileMode
from adktrace.core.text import strip_quotes
from adktrace.runtime.permissions.globs import GLOBSTAR, Glob, fold_case, has_wildcard, reject_unsupported_syntax

MAX_PATH_LENGTH = 4096
FILE_MODES: dict[str, FileMode] = {mode: mode for mode in get_args(FileMode)}

PathParts = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ResolvedFile:
    """A file request with `~`, `..` and symbolic links resolved.

    Attributes:
        access: The request, with the real path.
        affected_paths: The paths that must all be allowed: the real path, and the symbolic link if one is deleted.
        aliases: Every path that identifies the file, case-folded. A deny rule that matches one denies the request.
        sandbox: The real path of the session directory, or None if there is no session.
    """

    access: FileAccess
    affected_paths: tuple[PathParts, ...]
    aliases: frozenset[PathParts]
    sandbox: PathParts | None

    @property
    def in_sandbox(self) -> bool:
        """Whether every affected path is inside the session directory."""
        return self.sandbox is not None and all(
            _get_relative_parts(self.sandbox, path) is not None for path in self.affected_paths
        )


def resolve_file(access: FileAccess, files_dir: Path | None) -> ResolvedFile:
    """Resolve `access`, with a relative path based on `files_dir`. Raise TypeError or ValueError if it is invalid."""
    mode = _parse_mode(access.mode)
    # Path.expanduser raises for a file name such as ~$draft.docx.
    path = os.path.expanduser(_decode_path(access.path))  # noqa: PTH111
    sandbox = None if files_dir is None else _resolve_symlinks(files_dir)
    if sandbox is None and not PurePath(path).is_absolute():
        raise ValueError("path is relative, but there is no session directory. Pass an absolute path.")
    requested_path = PurePath(*(sandbox or ()), path)
    real_path = _resolve_symlinks(requested_path)
    entry_path = _normalize_path(PurePath(*_resolve_symlinks(requested_path.parent), requested_path.name))
    affected_paths = (real_path, entry_path) if mode == "delete" and entry_path != real_path else (real_path,)
    aliases = frozenset(map(_fold_path, {real_path, entry_path, _normalize_path(requested_path)}))
    return ResolvedFile(FileAccess(str(PurePath(*real_path)), mode), affected_paths, aliases, sandbox)


class FileRule:
    """A compiled FileAccess rule: a literal base directory, and a glob for the path relative to it.

    `broad` selects the matching of deny and ask rules. `text` is the form of the rule that steps record.
    """

    def __init__(self, rule: FileAccess, *, broad: bool) -> None:
        text = strip_quotes(_decode_path(rule.path))
        _validate_rule_path(text)
        matches_all_modes = str(rule.mode) == "*" or (broad and rule.mode_is_default)
        self._mode = "*" if matches_all_modes else _parse_mode(rule.mode)
        self._broad = broad
        self.text = f"{self._mode} {text}"

        parts = PurePath(text).parts
        literal_count = next((index for index, part in enumerate(parts) if has_wildcard(part)), len(parts))
        patterns = list(parts[literal_count:])
        if ".." in patterns:
            raise ValueError("path must not contain .. after a wildcard. Specify the directory explicitly.")
        if text.endswith(("/", os.sep)):
            patterns.append(GLOBSTAR)
        self._is_unanchored = (
            broad and not literal_count and not text.startswith("./") and _has_no_directory_prefix(parts)
        )
        self._glob = Glob([GLOBSTAR, *patterns] if self._is_unanchored else patterns, broad=broad)

        base = Path(*parts[:literal_count])
        try:
            self._base = base.expanduser() if text.startswith("~") else base
        except RuntimeError:
            raise ValueError(
                f"The home directory {parts[0]} is unknown. Use an absolute path, or start with ./"
            ) from None
        # Resolved at construction, so that a symbolic link created later cannot redirect an allow rule.
        self._absolute_bases = (
            {_resolve_symlinks(self._base), _normalize_path(self._base)} if self._base.is_absolute() else set()
        )

    def is_match(self, file: ResolvedFile) -> bool:
        """Return whether the rule applies to the mode and path of `file`."""
        if self._mode not in ("*", file.access.mode):
            return False
        if self._is_unanchored:
            return any(self._glob.is_match(_strip_sandbox_prefix(path, file.sandbox)) for path in file.aliases)
        bases = self._get_bases(file.sandbox)
        if not self._broad:
            return all(any(self._is_match_under(base, path) for base in bases) for path in file.affected_paths)
        folded_bases = [_fold_path(base) for base in bases]
        is_delete = file.access.mode == "delete"
        return any(
            # Deleting an ancestor directory also deletes the paths that the rule protects.
            self._is_match_under(base, path) or (is_delete and _get_relative_parts(path, base) is not None)
            for path in file.aliases
            for base in folded_bases
        )

    def _get_bases(self, sandbox: PathParts | None) -> set[PathParts]:
        if self._absolute_bases:
            return self._absolute_bases | {_resolve_symlinks(self._base)} if self._broad else self._absolute_bases
        if sandbox is None:
            return set()
        base = PurePath(*sandbox, self._base)
        # Tools can create symbolic links in the session directory, so an allow rule does not follow them.
        return {_normalize_path(base), _resolve_symlinks(base)} if self._broad else {_normalize_path(base)}

    def _is_match_under(self, base: PathParts, path: PathParts) -> bool:
        relative_parts = _get_relative_parts(base, path)
        return relative_parts is not None and self._glob.is_match(relative_parts)


def _validate_rule_path(text: str) -> None:
    if not text:
        raise ValueError('path must not be empty. Write "./" for the session directory, or "/" for every file.')
    if "://" in text:
        raise ValueError("path must be a file system path, got a URL. Use WebAccess for URLs.")
    if re.match(r"\$\w|%\w+%", text) or "${" in text:
        raise ValueError("Environment variables in path are not expanded. Use ~ or a literal path.")
    reject_unsupported_syntax(text)
    if "\\" in text and os.sep == "/":
        raise ValueError("path must not contain a backslash. Write / between path segments.")


def _has_no_directory_prefix(parts: PathParts) -> bool:
    return len(parts) == 1 or parts[:1] == (GLOBSTAR,)


def _strip_sandbox_prefix(path: PathParts, sandbox: PathParts | None) -> PathParts:
    """Return `path` relative to `sandbox`, or to the root if it is outside `sandbox`.

    Otherwise a deny rule for .* would match every file of a sandbox under ~/.local.
    """
    relative_parts = None if sandbox is None else _get_relative_parts(_fold_path(sandbox), path)
    return (path[1:] if relative_parts is None else relative_parts) or ("",)


def _decode_path(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}.")
    text = os.fsdecode(path)
    if "\0" in text:
        raise ValueError("path must not contain a NUL character.")
    if len(text) > MAX_PATH_LENGTH:
        raise ValueError(f"path must have at most {MAX_PATH_LENGTH} characters, got {len(text)}.")
    return text


def _parse_mode(mode: object) -> FileMode:
    parsed_mode = FILE_MODES.get(mode.strip().lower()) if isinstance(mode, str) else None
    if parsed_mode is None:
        raise ValueError(f"mode must be one of {', '.join(FILE_MODES)}, got {reprlib.repr(mode)}.")
    return parsed_mode


def _resolve_symlinks(path: PurePath) -> PathParts:
    real_path = os.path.realpath(path)
    # realpath stops at a symbolic link loop, and leaves the links after the next .. unresolved.
    if ".." in path.parts and os.path.realpath(real_path) != real_path:
        raise ValueError("path contains a symbolic link loop.")
    return PurePath(real_path).parts


def _normalize_path(path: PurePath) -> PathParts:
    parts = PurePath(os.path.normpath(path)).parts
    return ("/", *parts[1:]) if parts[0] == "//" else parts


def _fold_path(path: PathParts) -> PathParts:
    return tuple(map(fold_case, path))


def _get_relative_parts(base: PathParts, path: PathParts) -> PathParts | None:
    return path[len(base) :] if path[: len(base)] == base else None
