"""Immutable values and the protocols that every other package shares."""
