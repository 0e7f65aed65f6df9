"""Finds the first divergence between a recording and the recording of its replay."""

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Any

from adktrace.core.immutable import EMPTY
from adktrace.runtime.playback import describe_step
from adktrace.runtime.recording.export import get_parent_key, get_request_source
from adktrace.runtime.recording.turn_recording import Json
from adktrace.testing.replay.divergence import Divergence
from adktrace.testing.replay.matching import ValueMatcher

type _Identity = tuple[Any, ...]

_INTERRUPTED_STATUSES = ("failed", "cancelled", "unfinished")
_REQUEST_FIELDS = ("instruction", "messages", "tools", "config", "output_schema")


@dataclass(slots=True)
class _Step:
    """The compared `fields` of one step in the part `part`. An optional step may be missing from the other turn."""

    kind: str
    key: str
    part: int
    fields: Json
    is_optional: bool = False

    def describe(self) -> str:
        return describe_step(self.key.removesuffix("/results"))


def is_cancelled_attempt(step: Json) -> bool:
    """Return whether the recorded `step` is a model call attempt that was cancelled."""
    return (step["kind"], step.get("error", EMPTY).get("type")) == ("model", "CancelledError")


class TurnComparison:
    """Compares the documents of a turn and of its replay.

    Args:
        expected: The recorded turn.
        actual: The replay.
        substituted_calls: The keys of the tool calls that did not run, so that their inner steps are missing.
        stopped_key: The key of the unrecorded model call at which the replay stopped, or None.
        live_model: Whether the model was called, so that only the first attempt of a call is comparable.
    """

    def __init__(
        self, expected: Json, actual: Json, substituted_calls: Set[str], stopped_key: str | None, live_model: bool
    ) -> None:
        self._expected_parts, self._actual_parts = expected["parts"], actual["parts"]
        self._substituted_calls, self._stopped_key, self._live_model = substituted_calls, stopped_key, live_model
        self._matcher = ValueMatcher(expected)
        self._matching_pairs: set[tuple[int, int]] = set()
        self._expected, self._actual = self._index_steps(self._expected_parts), self._index_steps(self._actual_parts)
        self._writer_counts = Counter(
            (get_parent_key(step.key), name)
            for step in self._expected.values()
            if step.kind == "tool"
            for name in step.fields["state"].get("set", ())
        )

    def find_divergence(self) -> Divergence | None:
        """Return the first divergence in the recorded order, or None."""
        extra_position, extra = self._find_first_extra_step()
        for position, (identity, step) in enumerate(list(self._expected.items())[: self._count_comparable_steps()]):
            other = self._actual.get(identity)
            if extra is not None and position >= extra_position:
                is_replaced = other is None and _get_agent_key(step.key) != _get_agent_key(extra.key)
                return self._describe_extra_step(extra, step if is_replaced and step.kind == "model" else None)
            if other is not None:
                if divergence := self._compare_steps(step, other):
                    return divergence
            elif not step.is_optional:
                return self._describe_missing_step(step)
        return self._compare_ends() if extra is None else self._describe_extra_step(extra, None)

    def _count_comparable_steps(self) -> int:
        """Return the number of recorded steps, without those that completed while a failure cancelled their branch."""
        part, steps = self._expected_parts[-1], list(self._expected.items())
        is_concurrent = any(step["kind"] == "begin" for step in part["steps"])
        error = self._actual_parts[-1].get("error")
        if not (is_concurrent and error and self._matcher.match_values(part.get("error"), error)):
            return len(steps)
        completed = {identity for identity, step in self._actual.items() if not step.is_optional}
        model_keys = {identity[1] for identity in completed if identity[0] == "model"}
        # A missing attempt of a call that the replay completed is a missing retry, and no effect of the cancellation.
        positions = [
            position
            for position, (identity, step) in enumerate(steps, 1)
            if not step.is_optional and (identity in completed or (step.kind == "model" and step.key in model_keys))
        ]
        return max(positions, default=len(steps))

    def _index_steps(self, parts: list[Json]) -> dict[_Identity, _Step]:
        steps: dict[_Identity, _Step] = {}
        requests: dict[str, Json] = {}
        attempt_counts = Counter[str]()
        for part, item in ((index, step) for index, values in enumerate(parts) for step in values["steps"]):
            kind, key = item["kind"], item["step"]
            if kind == "model":
                source, is_cancelled = get_request_source(key), is_cancelled_attempt(item)
                requests[source] = _expand_request(requests.get(source, {"messages": []}), item["request"])
                attempt_counts[key] += not is_cancelled
                attempt = None if self._live_model else (part,) if is_cancelled else attempt_counts[key]
                step = _Step(kind, key, part, requests[source], is_cancelled and key != self._stopped_key)
                if not self._is_inside_substituted_call(key):
                    steps.setdefault((kind, key, attempt), step)
            elif (fields := _get_fields(item)) is not None and not self._is_inside_substituted_call(key):
                steps[kind, key] = _Step(kind, key, part, fields, item.get("unfinished", False))
        return steps

    def _is_inside_substituted_call(self, key: str) -> bool:
        return any(parent in self._substituted_calls for parent in _iterate_parent_keys(key))

    def _find_first_extra_step(self) -> tuple[int, _Step | None]:
        """Return the first step that only the replay has, and the number of recorded steps before it."""
        positions = {identity: position for position, identity in enumerate(self._expected)}
        last_indexes = {
            parent: index
            for index, (identity, step) in enumerate(self._actual.items())
            if identity in positions
            for parent in _iterate_parent_keys(step.key)
        }
        position = 0
        for index, (identity, step) in enumerate(self._actual.items()):
            if identity in positions:
                position = max(position, positions[identity] + 1)
            elif not step.is_optional:
                # An interruption may reach a replayed agent a little later than it reached the original.
                is_last = last_indexes.get(_get_agent_key(step.key), -1) < index
                status = self._expected_parts[step.part]["status"]
                is_interrupted = status in _INTERRUPTED_STATUSES and status == self._actual_parts[step.part]["status"]
                if not (is_last and is_interrupted) or step.key == self._stopped_key:
                    return position, step
        return position, None

    def _compare_steps(self, expected: _Step, actual: _Step) -> Divergence | None:
        for name, value in expected.fields.items():
            values: tuple[Any, ...] = value, actual.fields[name]
            if expected.kind == "tool" and name == "state":
                values = tuple(self._remove_contended_keys(expected.key, writes) for writes in values)
            if expected.kind == "model" and name == "messages":
                is_match = len(value) == len(values[1]) and all(map(self._match_once, *values, strict=True))
            else:
                is_match = (
                    self._match_once(*values) if expected.kind == "model" else self._matcher.match_values(*values)
                )
            if not is_match:
                return Divergence(expected.describe(), name, *values)
        return None

    def _match_once(self, expected: Any, actual: Any) -> bool:
        """Compare two values that successive requests share, and that the indexed steps keep alive."""
        pair = id(expected), id(actual)
        if pair not in self._matching_pairs and not self._matcher.match_values(expected, actual):
            return False
        self._matching_pairs.add(pair)
        return True

    def _remove_contended_keys(self, key: str, writes: Json) -> Json:
        """Remove the keys that parallel calls wrote. The event of their results has the final values."""
        model_key = get_parent_key(key)
        values = {name: v for name, v in writes.get("set", EMPTY).items() if self._writer_counts[model_key, name] < 2}
        return {name: item for name, item in (writes | {"set": values}).items() if item}

    def _describe_extra_step(self, extra: _Step, replaced: _Step | None) -> Divergence:
        if name := _find_effect_field(extra):
            return Divergence(extra.describe(), name, None, extra.fields[name])
        return Divergence(extra.describe(), "step", replaced and replaced.describe(), extra.describe())

    def _describe_missing_step(self, step: _Step) -> Divergence:
        error = self._actual_parts[-1].get("error")
        if error and not self._matcher.match_values(self._expected_parts[-1].get("error"), error):
            return Divergence(step.describe(), "step", step.describe(), _format_error(error))
        if name := _find_effect_field(step):
            return Divergence(step.describe(), name, step.fields[name], None)
        return Divergence(step.describe(), "step", step.describe(), None)

    def _compare_ends(self) -> Divergence | None:
        expected, actual = _describe_end(self._expected_parts[-1]), _describe_end(self._actual_parts[-1])
        # A cancellation or a crash may have come after the last step.
        is_interrupted = expected["status"] in ("cancelled", "unfinished") and actual["status"] != "failed"
        if is_interrupted or self._matcher.match_values(expected, actual):
            return None
        return Divergence("turn", "result", expected, actual)


def _iterate_parent_keys(key: str) -> Iterator[str]:
    while key := get_parent_key(key):
        yield key


def _get_agent_key(key: str) -> str:
    return next((item for item in _iterate_parent_keys(key) if item.rpartition("/")[2].startswith("agent:")), "")


def _expand_request(previous: Json, changes: Json) -> Json:
    """Return the complete request that a recording stores as `changes` to `previous`."""
    request = previous | changes
    if "instruction" in changes:
        request["instruction"] = "\n".join(changes["instruction"])
    repeated_messages = previous["messages"][: changes["repeated_messages"]]
    request["messages"] = repeated_messages + list(map(_remove_ids, changes["messages"]))
    return {name: request[name] for name in _REQUEST_FIELDS}


def _remove_ids(content: Json) -> Json:
    """Return `content` without call ids and provider data."""
    if "parts" not in content:
        return content
    parts = [
        {
            name: {k: v for k, v in value.items() if k != "id"} if name.startswith("function_") else value
            for name, value in part.items()
            if name != "provider_data"
        }
        for part in content["parts"]
    ]
    return content | {"parts": parts}


def _split_content(content: Json | None) -> tuple[list[Json], Any]:
    """Return the tool calls of `content`, and its reply: a str if it has only text, or else a list of parts."""
    parts = [part for part in _remove_ids(content or {"parts": []})["parts"] if not part.get("thought")]
    reply = [part for part in parts if "function_call" not in part]
    is_text = all(part.keys() <= {"text"} for part in reply)
    calls = [part["function_call"] for part in parts if "function_call" in part]
    return calls, "".join(part.get("text", "") for part in reply) if is_text else reply


def _get_fields(step: Json) -> Json | None:
    """Return the compared values of `step`, or None if it is only an input of the replay."""
    state = step.get("state", {})
    match step["kind"]:
        case "tool":
            result, actions = step.get("result"), step.get("actions", {})
            return {"tool_call": step["call"], "result": result, "state": state, "actions": actions}
        case "event" | "callbacks":
            calls, reply = _split_content(step.get("content"))
            return {"tool_call": calls, "result": reply, "state": state}
        case "save" | "task":
            return {}
    return None


def _find_effect_field(step: _Step) -> str | None:
    """Return the first field with a value, if `step` is an event or a callback, which exists only for that value."""
    is_effect = step.kind in ("event", "callbacks")
    return next((name for name, value in step.fields.items() if value and is_effect), None)


def _format_error(error: Json) -> str:
    return f"{error['type']}: {error['message']}"


def _describe_end(part: Json) -> Json:
    if "error" in part:
        return {"status": part["status"], "error": _format_error(part["error"])}
    return {"status": part["status"], "reply": _split_content(part.get("reply"))[1]}
