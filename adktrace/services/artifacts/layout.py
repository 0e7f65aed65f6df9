"""The stored layout of artifacts in an object backend.

    layout                        the version of this layout
    OWNER/names/NAME              the artifact's name and the id of its series
    OWNER/series/SERIES/VERSION   one version: a JSON header line, followed by the data unless it is large
    OWNER/series/SERIES/data-ID   the data of a large version

An artifact exists exactly while its name object does, so creation and deletion are one write each. A reused name gets
a new series, so a save that races with a delete cannot leave a gap. Versions are created in order with conditional
writes, so the latest is found without listing them.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from adktrace.core.content import Part
from adktrace.core.ids import generate_id
from adktrace.services.artifacts.backends import ROOT_PREFIX, ObjectBackend
from adktrace.services.artifacts.base import Artifact, Owner
from adktrace.services.path_segments import decode_segment, encode_segment
from adktrace.services.serialization import build_part, decode_json, encode_json

LAYOUT_VERSION = 1
MAX_INLINE_BYTES = 128 * 1024

_LAYOUT_PATH = f"{ROOT_PREFIX}/layout"
_MAX_CACHED_SERIES = 10_000


class _VersionCount:
    lower_bound = 1


class ArtifactLayout:
    """Reads and writes artifacts in `backend`. Every method blocks."""

    def __init__(self, backend: ObjectBackend) -> None:
        self._backend = backend
        self._is_readable = self._is_writable = False
        self._get_cached_count = lru_cache(_MAX_CACHED_SERIES)(lambda series_path: _VersionCount())

    def save_version(self, owner: Owner, name: str, part: Part) -> int:
        """Store `part` as the next version of `name`, and return the version number."""
        self._check_writable()
        while True:
            series_path = self._find_series(owner, name)
            if series_path is None:
                series_id = generate_id()
                series_path = _build_series_path(owner, series_id)
                self._backend.write_object(f"{series_path}/0", self._prepare_record(series_path, part))
                if self._claim_path(_build_name_path(owner, name), encode_json({"name": name, "series": series_id})):
                    return 0
            else:
                version = self._append_version(series_path, part)
                if self._find_series(owner, name) == series_path:
                    return version
            # A concurrent call created the artifact first, or deleted it.
            self._backend.delete_prefix(series_path)

    def load_version(self, owner: Owner, name: str, version: int | None) -> Artifact | None:
        """Return `version` of `name`, or the latest if `version` is None. Return None if it does not exist."""
        series_path = self._find_series(owner, name)
        if series_path is None:
            return None
        resolved_version = self._count_series_versions(series_path) - 1 if version is None else version
        part = self._read_record(series_path, resolved_version)
        if version is None and self._find_series(owner, name) != series_path:
            # The series was being deleted, so the version that was read may not have been the latest.
            return self.load_version(owner, name, None)
        return None if part is None else Artifact(resolved_version, part)

    def list_names(self, owner: Owner) -> Sequence[str]:
        """Return the names of the artifacts of `owner`, in no particular order."""
        self._check_readable()
        names = []
        for path in self._backend.list_paths(f"{_build_owner_path(owner)}/names"):
            if (name := decode_segment(path.rpartition("/")[2])) is not None:
                names.append(name)
            elif entry := self._backend.read_object(path):
                names.append(decode_json(entry)["name"])
        return names

    def count_versions(self, owner: Owner, name: str) -> int:
        """Return the number of versions of `name`."""
        series_path = self._find_series(owner, name)
        return 0 if series_path is None else self._count_series_versions(series_path)

    def delete_artifact(self, owner: Owner, name: str) -> bool:
        """Delete every version of `name`, and return whether it existed."""
        series_path = self._find_series(owner, name)
        if series_path is not None:
            self._backend.delete_object(_build_name_path(owner, name))
            self._backend.delete_prefix(series_path)
        return series_path is not None

    def delete_user(self, app_name: str, user_id: str) -> None:
        """Delete every object of the user, including the data that interrupted saves have left."""
        self._check_readable()
        self._backend.delete_prefix(_build_user_path(app_name, user_id))
        self._get_cached_count.cache_clear()

    def _find_series(self, owner: Owner, name: str) -> str | None:
        self._check_readable()
        entry = self._backend.read_object(_build_name_path(owner, name))
        return None if entry is None else _build_series_path(owner, decode_json(entry)["series"])

    def _append_version(self, series_path: str, part: Part) -> int:
        record = self._prepare_record(series_path, part)
        version = self._count_series_versions(series_path)
        while not self._claim_path(f"{series_path}/{version}", record):
            version += 1
        self._get_cached_count(series_path).lower_bound = version + 1
        return version

    def _count_series_versions(self, series_path: str) -> int:
        """Find the first missing version by exponential search from the cached lower bound."""

        def is_missing(version: int) -> bool:
            return not self._backend.has_object(f"{series_path}/{version}")

        cached_count = self._get_cached_count(series_path)
        low, step = cached_count.lower_bound, 1
        while not is_missing(low + step - 1):
            low, step = low + step, step * 2
        count = cached_count.lower_bound = low + bisect_left(range(low, low + step - 1), True, key=is_missing)
        return count

    def _claim_path(self, path: str, unique_data: bytes) -> bool:
        """Create `path` with `unique_data`. Return False if a concurrent writer created it first."""
        while not self._backend.write_if_absent(path, unique_data):
            # The conflict may be with a retry of this write, or with a concurrent write that then failed.
            if (stored_data := self._backend.read_object(path)) is not None:
                return stored_data == unique_data
        return True

    def _prepare_record(self, series_path: str, part: Part) -> bytes:
        """Return the record for `part`. Large data is uploaded here once, so that version conflicts are cheap."""
        if part.inline_data is not None:
            data, metadata = part.inline_data.data, replace(part, inline_data=replace(part.inline_data, data=b""))
        else:
            data, metadata = (part.text or "").encode(errors="surrogatepass"), replace(part, text=part.text and "")
        record_id, is_external = generate_id(), len(data) > MAX_INLINE_BYTES
        header = encode_json({"id": record_id, "beside": is_external, "part": metadata}) + b"\n"
        if not is_external:
            return header + data
        self._backend.write_object(f"{series_path}/data-{record_id}", data)
        return header

    def _read_record(self, series_path: str, version: int) -> Part | None:
        record = self._backend.read_object(f"{series_path}/{version}")
        if record is None:
            return None
        header_line, _, inline_data = record.partition(b"\n")
        header = decode_json(header_line)
        data = self._backend.read_object(f"{series_path}/data-{header['id']}") if header["beside"] else inline_data
        if data is None:
            return None
        part = build_part(header["part"])
        if part.inline_data is not None:
            return replace(part, inline_data=replace(part.inline_data, data=data))
        return replace(part, text=data.decode(errors="surrogatepass")) if data else part

    def _check_readable(self) -> None:
        if self._is_readable:
            return
        marker = self._backend.read_object(_LAYOUT_PATH)
        if marker is not None and (version := decode_json(marker)["version"]) != LAYOUT_VERSION:
            raise RuntimeError(
                f"The artifact store has layout version {version}, but this adktrace release supports only version "
                f"{LAYOUT_VERSION}. Upgrade adktrace, or use another location. The store was not modified."
            )
        self._is_readable = True

    def _check_writable(self) -> None:
        if self._is_writable:
            return
        self._check_readable()
        marker = encode_json({"version": LAYOUT_VERSION})
        if self._backend.write_if_absent(_LAYOUT_PATH, marker) and self._backend.write_if_absent(_LAYOUT_PATH, marker):
            raise RuntimeError(
                "The object store ignores conditional writes, so concurrent saves could overwrite each other. "
                "Use a server that supports If-None-Match."
            )
        self._is_writable = True


def _build_user_path(app_name: str, user_id: str) -> str:
    return f"{ROOT_PREFIX}/apps/{encode_segment(app_name)}/{encode_segment(user_id)}"


def _build_owner_path(owner: Owner) -> str:
    app_name, user_id, *session = owner
    return f"{_build_user_path(app_name, user_id)}/" + (f"sessions/{encode_segment(session[0])}" if session else "user")


def _build_name_path(owner: Owner, name: str) -> str:
    return f"{_build_owner_path(owner)}/names/{encode_segment(name)}"


def _build_series_path(owner: Owner, series_id: str) -> str:
    return f"{_build_owner_path(owner)}/series/{series_id}"
