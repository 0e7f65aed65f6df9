"""Decides the permission requests of a replay from its recording, without a prompt."""

from copy import copy
from dataclasses import replace
from pathlib import Path

from adktrace.core.permissions import PermissionRequest
from adktrace.runtime.permissions import Decision, Permissions
from adktrace.runtime.recording.export import get_parent_key
from adktrace.runtime.recording.turn_recording import Json
from adktrace.services.types import SessionService
from adktrace.testing.replay.recorded_steps import RecordedSteps

_POLICY_SOURCES = ("rule", "no_prompter")


class ReplayPermissions(Permissions):
    """The decisions in `document`. The rules of `policy`, if it is not None, replace those that rules made."""

    def __init__(
        self, document: Json, steps: RecordedSteps, policy: Permissions | None, sessions: SessionService
    ) -> None:
        super().__init__()
        self._steps, self._sessions, self._has_policy = steps, sessions, policy is not None
        self._policy = copy(policy) if policy else Permissions()
        self._policy.prompter = None
        self._guarded_actions = {
            step["action"]
            for part in document["parts"]
            for step in part["steps"]
            if "action" in step and not (policy and step.get("decided_by") in _POLICY_SOURCES)
        }

    def guards_tool(self, name: str) -> bool:
        """Return whether the policy or the recording has a decision on calls of the tool `name`."""
        return f"call {name}" in self._guarded_actions or self._policy.guards_tool(name)

    async def decide_request(self, request: PermissionRequest, files_directory: Path | None, key: str) -> Decision:
        """Return the decision on the request `key`. A recorded one applies only to a call with the same arguments."""
        owner_key: str | None = get_parent_key(key)
        if request.tool_args is not None:
            owner_key = self._steps.find_call_key(get_parent_key(key), request.tool_name, request.tool_args)
        if owner_key is not None and not self._policy.denies_access(request.access, files_directory):
            steps = self._steps.get_current_steps("permission", f"{owner_key}/permission")
            matches = [step for step in steps if self._steps.has_action(step, request.action)]
            if not matches and self._steps.find_request(owner_key, request.action):
                return Decision(False, "user", request=request, is_pending=True)
            if len(matches) > 1:
                steps.remove(matches[0])
            for step in matches[:1]:
                if step["allowed"] or not (self._has_policy and step["decided_by"] in _POLICY_SOURCES):
                    return Decision(step["allowed"], step["decided_by"], step.get("rule"), step.get("approver"))
        decision = await self._policy.decide(request, files_directory, self._sessions)
        return (
            replace(decision, decided_by="no_prompter", request=None, is_pending=False)
            if decision.is_pending
            else decision
        )
