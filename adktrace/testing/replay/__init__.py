"""Replays a recorded turn with the agent's current code, and compares the two."""
