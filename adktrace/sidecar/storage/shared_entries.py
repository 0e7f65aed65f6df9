"""Small expiring values that the replicas of a server share through its storage backend."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Protocol

type EntryKind = Literal["live_report", "sampling_notice", "revoked_session"]


class SharedEntry(NamedTuple):
    """A value. Of the entries with one `kind` and `key`, the highest `version` counts, and then the youngest."""

    kind: EntryKind
    key: str
    value: str
    ttl_seconds: float
    """The age at which the entry expires."""
    version: int = 0
    age_seconds: float = 0.0
    """The backend's clock advances it, so clock skew between replicas has no effect."""


class SharedEntryTable(Protocol):
    """Stores shared entries. Every method may raise UnavailableError."""

    def save_entries(self, entries: Sequence[SharedEntry]) -> None:
        """Store `entries` durably."""

    def load_entries(self, saved_within_seconds: float | None) -> list[SharedEntry]:
        """Return the unexpired entries that were saved within `saved_within_seconds`, or all of them if it is None."""

    def delete_entries(self, kind: EntryKind, substrings: Collection[str]) -> None:
        """Remove every version of `kind` whose value contains one of `substrings`, and leave no copy of it."""
