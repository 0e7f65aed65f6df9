"""Helpers that evaluate a single permission request."""

from adktrace.core.ids import generate_id
from adktrace.core.permissions import PermissionRequest
from adktrace.runtime.permissions import Permissions
from adktrace.services.sessions.in_memory import InMemorySessionService


def create_request(access, *, reason="To test", app="app", user="ada", session="monday", forced=False):
    return PermissionRequest(generate_id(), access, reason, app, user, session, tool_name="worker", forced=forced)


async def decide_access(permissions, access, files_dir=None, sessions=None, **request_fields):
    return await permissions.decide(
        create_request(access, **request_fields), files_dir, sessions or InMemorySessionService()
    )


async def get_matching_effects(rule, access, files_dir=None):
    """Return whether `rule` matches `access` as an allow rule, a deny rule, both or neither."""
    effects = []
    for effect in ("allow", "deny"):
        decision = await decide_access(Permissions(**{effect: [rule]}), access, files_dir)
        assert decision.error is None
        if decision.decided_by == "rule":
            effects.append(effect)
    return {(): "neither", ("allow",): "allow only", ("deny",): "deny", ("allow", "deny"): "both"}[tuple(effects)]
