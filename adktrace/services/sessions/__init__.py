"""Storage of sessions, state, grants, task records and pending permission requests."""
