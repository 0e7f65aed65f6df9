"""Converts a turn's journal to a recording. docs/replay.md describes the document."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from adktrace.core.content import Content, FunctionCall, Part
from adktrace.core.events import Event
from adktrace.core.immutable import EMPTY
from adktrace.core.labels import REPLAY_LABEL
from adktrace.core.snapshot import ABSENT, materialize_state
from adktrace.runtime.llm.request_records import rebuild_messages
from adktrace.runtime.playback import JournalIndex
from adktrace.runtime.recording.masking import CredentialMasker
from adktrace.runtime.recording.turn_recording import Json, TurnRecording
from adktrace.runtime.recording.values import ValueEncoder, omit_empty, to_plain_json
from adktrace.runtime.resumption import create_missing_turn_error
from adktrace.runtime.run import Actions
from adktrace.runtime.tools.call_recovery import format_call_key
from adktrace.services.artifacts.base import ArtifactService
from adktrace.services.journal import (
    ErrorRecord,
    ModelRecord,
    RequestRecord,
    StateWrites,
    StoredJournal,
    ToolOutput,
    ToolRecord,
    require_journal_store,
)
from adktrace.services.sessions.scopes import iterate_state_changes
from adktrace.services.types import SessionKey, SessionService

USER_MESSAGE_KEY = "/user_message"


async def export_recording(
    sessions: SessionService, artifacts: ArtifactService, session: SessionKey, turn_id: str
) -> TurnRecording:
    """Return the recording of the turn `turn_id` in `session`, or raise KeyError."""
    stored = await require_journal_store(sessions).read_journal(session, turn_id)
    if stored is None:
        raise await create_missing_turn_error(sessions, session, turn_id)
    index = JournalIndex(stored, turn_id)
    if index.input is None:
        raise KeyError(f"The turn {turn_id!r} ended before its first agent ran, so it has nothing to replay.")
    # The root's saves are the uploads, which a live tool may read even if the turn did not.
    versions = {
        (get_subject(key), version)
        for kind, key, version in stored.entries
        if (kind == "load" and version is not None) or (kind == "save" and not get_parent_key(key))
    }
    parts = {
        (name, version): artifact.part
        for name, version in sorted(versions)
        if (artifact := await artifacts.load(session, name, version))
    }
    masker = CredentialMasker()
    document = _DocumentBuilder(stored, index, masker).build_document(session, turn_id, parts)
    if secrets := masker.found_secrets:
        document = _DocumentBuilder(stored, index, CredentialMasker(secrets)).build_document(session, turn_id, parts)
    return TurnRecording(document)


def get_parent_key(key: str) -> str:
    """Return the key of the step that encloses the step `key`."""
    return key.rpartition("/")[0]


def get_subject(key: str) -> str:
    """Return the name of the tool or artifact, or the action, in the last segment of the step key `key`."""
    return unquote(key.rpartition("/")[2].partition(":")[2].rpartition("#")[0], errors="surrogatepass")


def get_request_source(key: str) -> str:
    """Return what groups the model call `key` with those whose requests it may repeat."""
    agent_key, _, call = key.rpartition("/model#")
    return f"{agent_key}/{call.partition('/')[2]}"


def _get_invocation_key(key: str) -> str:
    """Return a key that is equal for the steps of one agent tool's invocation, and is "" for the turn's own steps."""
    prefix, separator, suffix = key.rpartition("/invocation#")
    return prefix + separator + suffix.partition("/")[0] if separator else ""


def _apply_events(state: Mapping[str, Any], events: Sequence[Event]) -> Json:
    changes = {key: value for event in events for _, key, value in iterate_state_changes(event)}
    return {key: value for key, value in {**materialize_state(state), **changes}.items() if value is not ABSENT}


class _DocumentBuilder:
    """Builds the document of the journal `stored`, whose `index` has an input."""

    def __init__(self, stored: StoredJournal, index: JournalIndex, masker: CredentialMasker) -> None:
        self._stored, self._index = stored, index
        self._masker, self._encoder = masker, ValueEncoder(masker)
        first_count = index.parts[0].start.event_count
        self._history = list(stored.events[:first_count])
        self._events_by_invocation = defaultdict[str, list[Event]](list, {"": list(stored.events[first_count:])})
        self._events_by_id = {event.id: event for event in self._events_by_invocation[""]}
        self._calls: dict[str, FunctionCall] = {}
        self._previous_requests: dict[str, tuple[Json, list[Content | str]]] = {}

    def build_document(self, session: SessionKey, turn_id: str, artifacts: Mapping[tuple[str, int], Part]) -> Json:
        turn_input, encoder, mask_json = self._index.input, self._encoder, self._masker.mask_json
        assert turn_input is not None
        first_events = self._events_by_invocation[""][: turn_input.event_count]
        message_entry = self._index.entries.get(("event", USER_MESSAGE_KEY))
        updates = _apply_events(EMPTY, [*first_events, *([message_entry.value] if message_entry else ())])
        labels = {key: value for key, value in turn_input.labels.items() if key != REPLAY_LABEL}
        return {
            "turn": {
                "turn_id": turn_id,
                **mask_json(session._asdict()),
                **omit_empty(labels=mask_json(labels), config=turn_input.config),
            },
            "state": mask_json(materialize_state(self._index.parts[0].state)),
            "history": list(map(encoder.encode_event, self._history)),
            "task_reports": [encoder.encode_event(event) for event in first_events if event.content],
            "state_updates": encoder.encode_writes(StateWrites(updates, (), turn_input.temporary_keys)),
            "message": encoder.encode_content(turn_input.message),
            "artifacts": [
                {"name": name, "version": version, "part": encoder.encode_part(part)}
                for (name, version), part in artifacts.items()
            ],
            "parts": self._build_parts(turn_id),
        }

    def _build_parts(self, turn_id: str) -> list[Json]:
        parts: list[Json] = []
        for kind, key, value in self._stored.entries:
            if kind == "part":
                parts.append(self._describe_interval(len(parts), turn_id) | {"steps": [], "status": "unfinished"})
            elif kind == "end":
                reply, error = self._encoder.encode_content(value.reply), self._encoder.encode_error(value.error)
                parts[-1] |= omit_empty(status=value.status, reply=reply, error=error)
            elif key != USER_MESSAGE_KEY and (fields := self._describe_step(kind, key, value)) is not None:
                parts[-1]["steps"].append({"step": key, "kind": kind} | fields)
        parts[-1]["steps"] += self._describe_unfinished_calls()
        return parts

    def _describe_interval(self, part_index: int, turn_id: str) -> Json:
        """Return the events and the state change that other turns made before the part `part_index`."""
        if not part_index:
            return {}
        previous, part = self._index.parts[part_index - 1 : part_index + 1]
        events = self._stored.events[previous.start.event_count : part.start.event_count]
        before = _apply_events(previous.state, [event for event in events if event.turn_id == turn_id])
        after = materialize_state(part.state)
        values = {key: value for key, value in after.items() if before.get(key, ABSENT) != value}
        return omit_empty(
            history=[self._encoder.encode_event(event) for event in events if event.turn_id != turn_id],
            state=self._encoder.encode_writes(StateWrites(values, tuple(before.keys() - after.keys()))),
        )

    def _describe_step(self, kind: str, key: str, value: Any) -> Json | None:
        """Return the fields of a journal entry's step, or None if the recording omits the entry."""
        encoder, masker = self._encoder, self._masker
        match kind:
            case "model":
                return self._describe_attempt(key, value)
            case "event":
                event = self._events_by_id.get(value) if isinstance(value, str) else value
                return None if event is None else self._describe_event(key, event)
            case "tool" | "output":
                return self._describe_call(key, value)
            case "callbacks":
                reply, state = encoder.encode_content(value.reply), encoder.encode_writes(value.writes)
                return omit_empty(content=reply, state=state) or None
            case "permission" | "request":
                # The key of a request from code contains its URL, which may have a credential.
                owner_key, is_rule = get_parent_key(key), key.endswith("/rule")
                action = f"call {get_subject(owner_key)}" if is_rule else get_subject(key)
                fields = {"step": f"{owner_key}/permission", "action": masker.mask_text(action)}
                return fields | (masker.mask_json(to_plain_json(value)) or {})
            case "toolset":
                if isinstance(value, ErrorRecord):
                    return {"error": encoder.encode_error(value)}
                return {"tools": encoder.encode_declarations(value)}
            case "merge" | "conflict":
                return {"state": encoder.encode_writes(value)}
            case "save" if not get_parent_key(key):
                return None  # An upload, which the recorded message already references.
            case "save" | "load" | "task" | "list":
                return {"value": to_plain_json(value)}
            case "begin":
                return {}
            case "search":
                return {"value": masker.mask_json(to_plain_json(value))}
        return None

    def _describe_attempt(self, key: str, attempt: ModelRecord) -> Json:
        return {
            "model": attempt.model_name,
            "request": self._describe_request(key, attempt.request),
            **omit_empty(
                response=attempt.response and self._encoder.encode_response(attempt.response),
                error=self._encoder.encode_error(attempt.error),
                picodollars=attempt.cost,
            ),
        }

    def _describe_request(self, key: str, request: RequestRecord) -> Json:
        """Return what `request` changes in the previous one of its source, so that the size of a file stays linear."""
        invocation_key, source = _get_invocation_key(key), get_request_source(key)
        history = () if invocation_key else self._history
        messages = rebuild_messages(request, history, self._events_by_invocation[invocation_key])
        previous_fields, previous_messages = self._previous_requests.get(source, ({}, []))
        fields = {
            "instruction": request.instruction,
            "tools": request.tools,
            "config": request.config,
            "output_schema": request.output_schema,
        }
        self._previous_requests[source] = fields, messages
        encoders: Json = {
            "instruction": lambda text: self._masker.mask_text(str(text)).split("\n"),
            "tools": self._encoder.encode_declarations,
            "config": lambda config: self._masker.mask_json(to_plain_json(config)),
            "output_schema": self._masker.mask_schema,
        }
        pairs = zip(previous_messages, messages, strict=False)
        repeated_count = sum(1 for _ in takewhile(lambda pair: pair[0] is pair[1] or pair[0] == pair[1], pairs))
        return {
            **{name: encoders[name](v) for name, v in fields.items() if previous_fields.get(name, ABSENT) != v},
            "repeated_messages": repeated_count,
            "messages": list(map(self._describe_message, messages[repeated_count:])),
        }

    def _describe_message(self, message: Content | str) -> Json | None:
        if isinstance(message, str):  # A digest of unmasked messages, which a replay cannot reproduce.
            return {"omitted_messages": int(message.partition(":")[0])}
        return self._encoder.encode_content(message)

    def _describe_event(self, key: str, event: Event) -> Json:
        if invocation_key := _get_invocation_key(key):
            self._events_by_invocation[invocation_key].append(event)
        for index, call in enumerate(event.content.function_calls if event.content else ()):
            self._calls[format_call_key(key, call.name, index)] = call
        return omit_empty(
            id=event.id,
            content=None if key.endswith("/results") else self._encoder.encode_content(event.content),
            state=self._encoder.encode_writes(StateWrites(event.state_delta or EMPTY, event.state_removed)),
        )

    def _describe_call(self, key: str, record: ToolRecord | ToolOutput) -> Json:
        fields = {"call": self._encoder.encode_call(self._calls[key])}
        if record.result is not None:
            fields["result"] = self._masker.mask_json(record.result)
        return fields | omit_empty(
            error=self._encoder.encode_error(record.error) if isinstance(record, ToolOutput) else None,
            state=self._encoder.encode_writes(record.writes),
            actions=record.actions and to_plain_json(Actions(*record.actions)),
            skipped=isinstance(record, ToolRecord) and not record.has_tool_run,
        )

    def _describe_unfinished_calls(self) -> Iterator[Json]:
        for key, call in self._calls.items():
            if ("tool", key) not in self._index.entries:
                yield {"step": key, "kind": "tool", "call": self._encoder.encode_call(call), "unfinished": True}
