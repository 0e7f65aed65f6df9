"""Looks up the recorded steps that a replay substitutes."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Any

from adktrace.runtime.recording.masking import CredentialMasker
from adktrace.runtime.recording.turn_recording import Json
from adktrace.testing.replay.matching import ValueMatcher


def _has_output(step: Json) -> bool:
    return "call" in step and not (step.get("skipped") or step.get("unfinished"))


class RecordedSteps:
    """The steps of the recording `document`.

    Attributes:
        part_index: The index of the part that is being replayed.
    """

    def __init__(self, document: Json) -> None:
        self.part_index = 0
        self._parts: list[Json] = document["parts"]
        self._matcher, self._masker = ValueMatcher(document), CredentialMasker()
        self._steps = defaultdict[tuple[int, str, str], list[Json]](list)
        self._calls_by_name = defaultdict[str, dict[str, Json]](dict)
        self._used_call_keys: set[str] = set()
        for index, part in enumerate(self._parts):
            for step in part["steps"]:
                self._steps[index, step["kind"], step["step"]].append(step)
                if "call" in step:
                    self._calls_by_name[step["call"]["name"]][step["step"]] = step["call"]

    @property
    def part(self) -> Json:
        """The part that is being replayed."""
        return self._parts[self.part_index]

    @property
    def is_last_part(self) -> bool:
        """Whether the current part is the last."""
        return self.part_index == len(self._parts) - 1

    def get_current_steps(self, kind: str, key: str) -> list[Json]:
        """Return the current part's steps with `kind` and `key`. The caller may remove those that it has used."""
        return self._steps[self.part_index, kind, key]

    def find_step(self, kind: str, key: str) -> Json | None:
        """Return the first step with `kind` and `key` in the current part, or else in any part."""
        indexes = chain([self.part_index], range(len(self._parts)))
        return next((steps[0] for index in indexes if (steps := self._steps.get((index, kind, key)))), None)

    def find_call_key(self, key: str, name: str, args: Mapping[str, Any]) -> str | None:
        """Return `key` if its recorded call has `name` and `args`, or else the key of another call that does."""
        calls, masked_args = self._calls_by_name[name], self._masker.mask_json(args)
        if key in calls and self._matcher.match_values(calls[key]["args"], masked_args):
            return key
        keys = [item for item, call in calls.items() if self._matcher.match_values(call["args"], masked_args)]
        return min(keys, key=self._used_call_keys.__contains__, default=None)

    def take_output(self, key: str, *, is_any_part: bool) -> Json | None:
        """Return the step with what the tool itself did in the call `key`, or None if it did not complete."""
        for index in range(len(self._parts)) if is_any_part else [self.part_index]:
            for step in (*self._steps[index, "output", key], *self._steps[index, "tool", key]):
                if _has_output(step):
                    self._used_call_keys.add(key)
                    return step
        return None

    def list_call_parts(self, key: str, *, is_routing: bool) -> list[int]:
        """Return the index of each part in which the tool of the call `key` completed or had an inner step.

        If `is_routing`, only inner steps count, because an agent tool also completes when it declines to run again.
        """
        return [
            index
            for index, part in enumerate(self._parts)
            for step in part["steps"]
            if step["step"].startswith(f"{key}/") or (step["step"] == key and not is_routing and _has_output(step))
        ]

    def find_request(self, key: str, action: str | None = None) -> Json | None:
        """Return a request inside the step `key` for which the current part is suspended. `action` selects one."""
        parts = self._parts[: self.part_index + 1] if self.part["status"] == "suspended" else ()
        steps = (step for part in reversed(parts) for step in part["steps"] if step["kind"] == "request")
        return next((s for s in steps if s["step"].startswith(f"{key}/") and self.has_action(s, action)), None)

    def has_action(self, step: Json, action: str | None) -> bool:
        """Return whether the permission `step` is for `action`. None matches every action."""
        return action is None or self._matcher.match_values(step["action"], self._masker.mask_text(action))
