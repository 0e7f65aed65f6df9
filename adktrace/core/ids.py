"""Ids for turns, invocations, sessions, events and tasks."""

from collections.abc import Iterator
from itertools import count
from os import urandom
from uuid import uuid7


def generate_id() -> str:
    """Return a UUIDv7 as 32 hex digits. The timestamp prefix keeps inserts at the end of a database index."""
    return uuid7().hex


def generate_invocation_id() -> str:
    """Return 32 random hex digits. No database indexes invocation ids, so they need no timestamp prefix."""
    return urandom(16).hex()


def generate_event_ids() -> Iterator[str]:
    """Return an endless sequence of ids of 32 hex digits.

    Events are not indexed by id, and a turn has many, so they share one random prefix instead of each having a UUID.
    """
    return map(f"{urandom(12).hex()}%08x".__mod__, count())
