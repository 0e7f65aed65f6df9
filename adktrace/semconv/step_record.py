"""StepRecord, the framework-independent meaning of a span, and its parser for first-party spans."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from itertools import compress
from operator import attrgetter, ne
from typing import Any, get_args

from adktrace.core.model import Usage
from adktrace.core.steps import ArtifactOperation, ArtifactScope, DecidedBy, Origin, Outcome, ResourceKind, StepKind
from adktrace.semconv import attributes as names
from adktrace.semconv.values import NANOSECONDS_PER_SECOND, OTHER, parse_cost, parse_count, parse_seconds, parse_text


@dataclass(slots=True)
class StepRecord:
    """The step that a span describes. An empty string or None means that the span has no such value."""

    step: StepKind
    outcome: str = "ok"
    agent: str = ""
    turn_id: str = ""
    invocation_id: str = ""
    session_id: str = ""
    user_id: str = ""
    error_type: str = ""
    error_message: str = ""
    """Set only if the span's status and events do not contain the message."""

    counted: bool = True
    """False if only the ids and `turn_outcome` apply, because another span reports the work or it never ran."""
    timed: bool = True
    """False if the span stays open during other work, so that its duration is not the step's."""

    # Fields that describe the turn
    origin: str = ""
    is_resumed: bool = False
    earlier_duration: float = 0.0
    turn_outcome: str = ""
    """The turn's outcome unless a later span overrides it. Empty if the span does not determine it."""
    turn_outcome_ns: int = 0
    """The time at which `turn_outcome` was determined, or 0 for the span's end time."""
    is_empty_response: bool = False
    """The model call gave no response. If it is the last call, the turn failed despite the root's status."""
    may_be_root: bool = False
    """This span may end the turn, even if its parent span never arrives."""
    may_omit_model_calls: bool = False
    """The library does not trace this agent's model calls itself, so without a model span their usage is unknown."""
    deduplication_key: str = ""
    """The id of the model response or tool call."""
    completes_earlier_span: bool = False
    """This span is a log record of the response to an earlier sibling span, which has no usage."""

    # Model steps
    provider: str = ""
    model: str = ""
    """The requested model."""
    response_model: str = ""
    finish_reason: str = ""
    input_tokens: int | None = None
    output_tokens: int | None = None
    never_reports_tokens: bool = False
    """The library omits token counts, so a failed call without them may still have a cost."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    time_to_first_chunk: float | None = None
    usage_details: dict[str, int] | None = None
    """The non-zero counts that may have their own price, by their key in `attributes.USAGE_DETAILS`."""
    is_usage_incomplete: bool = False
    """The call was interrupted, so the provider may bill more than the token counts."""
    service_tier: str = ""
    server_address: str = ""
    reported_cost: int | None = None
    """The cost that the span states, in picodollars."""
    cost: int | None = None
    """The result of `calculate_cost`, in picodollars."""

    # Tool and permission steps
    tool: str = ""
    is_unknown_tool: bool = False
    arguments_digest: str = ""
    """For a third-party call, a keyed digest that is comparable only within its trace."""
    result_digest: str = ""
    permission_wait: float = 0.0
    """For a tool step, the part of its duration spent waiting. For a permission step, the wait while suspended."""
    resource_kind: str = ""
    decision: str = ""
    decided_by: str = ""

    # Artifact and task steps
    operation: str = ""
    scope: str = ""
    missing: bool = False
    version: int | None = None
    size: int | None = None
    task_kind: str = ""

    def include_separate_tokens(self, total_tokens: int | None = None) -> None:
        """Add cached and reasoning tokens to the input and output counts, if the producer reported them separately.

        They are separate if they exceed the count that should include them, or if `total_tokens` adds them to it.
        """
        cached, reasoning = self.cache_read_tokens + self.cache_write_tokens, self.reasoning_tokens
        excess = (total_tokens or 0) - (self.input_tokens or 0) - (self.output_tokens or 0)
        if self.input_tokens is not None and (cached > self.input_tokens or excess in (cached, cached + reasoning)):
            self.input_tokens += cached
            excess -= cached
        if self.output_tokens is not None and (reasoning > self.output_tokens or excess == reasoning):
            self.output_tokens += reasoning

    def split_tokens(self) -> tuple[int, int, int, int, int]:
        """Split the totals into plain input, cache read, cache write, plain output and reasoning tokens."""
        input_tokens, output_tokens = self.input_tokens or 0, self.output_tokens or 0
        if not (self.cache_read_tokens or self.cache_write_tokens or self.reasoning_tokens):
            return input_tokens, 0, 0, output_tokens, 0
        cache_read = min(self.cache_read_tokens, input_tokens)
        cache_write = min(self.cache_write_tokens, input_tokens - cache_read)
        reasoning = min(self.reasoning_tokens, output_tokens)
        return input_tokens - cache_read - cache_write, cache_read, cache_write, output_tokens - reasoning, reasoning

    def get_total_duration_ns(self, duration_ns: int | None) -> int | None:
        """Return the span's `duration_ns` plus the time that an invocation, task or request took before its resume."""
        seconds = self.permission_wait if self.step == "permission" else self.earlier_duration
        if not seconds or duration_ns is None:
            return duration_ns
        return min(duration_ns + round(seconds * NANOSECONDS_PER_SECOND), 2**63 - 1)

    def to_stored_fields(self) -> dict[str, object]:
        """Return the fields that differ from their defaults, by stored JSON key, without `turn_id`."""
        values = _get_stored_values(self)
        is_non_default = map(ne, values, _STORED_DEFAULTS.values(), strict=True)
        return dict(compress(zip(_STORED_DEFAULTS, values, strict=True), is_non_default))

    @classmethod
    def from_stored_fields(cls, stored_fields: Mapping[str, Any], turn_id: str) -> StepRecord:
        """Create a record of the turn `turn_id` from the result of `to_stored_fields`. Ignore unknown keys."""
        values = {name: value for key, value in stored_fields.items() if (name := _FIELD_NAMES_BY_STORED_KEY.get(key))}
        return cls(turn_id=turn_id, **values)


# The JSON keys of the TRANSLATION attribute and the `foreign_facts` column are a stored format.
# These differ from their field names.
_RENAMED_STORED_KEYS = {
    "turn_outcome": "verdict",
    "turn_outcome_ns": "verdict_ns",
    "is_empty_response": "gave_no_answer",
    "is_unknown_tool": "tool_is_made_up",
    "deduplication_key": "same_work",
}
_STORED_FIELDS = {
    _RENAMED_STORED_KEYS.get(field.name, field.name): field for field in fields(StepRecord) if field.name != "turn_id"
}
_FIELD_NAMES_BY_STORED_KEY = {key: field.name for key, field in _STORED_FIELDS.items()}
_STORED_DEFAULTS = {key: field.default for key, field in _STORED_FIELDS.items()}
_get_stored_values = attrgetter(*_FIELD_NAMES_BY_STORED_KEY.values())


Attributes = Mapping[str, Any]

MAX_SIZE_BYTES = 2**50

_STEP_KINDS = get_args(StepKind)
_OUTCOMES = get_args(Outcome)
# Only an exported lost step has this outcome. It is never counted, so the outcome does not become a label value.
_LOST = "lost"
_ORIGINS = get_args(Origin)
_DECISION_SOURCES = get_args(DecidedBy)
_RESOURCE_KINDS = get_args(ResourceKind)
_OPERATIONS = get_args(ArtifactOperation)
_SCOPES = get_args(ArtifactScope)
_get_detail_counts = attrgetter(*names.USAGE_DETAILS)
_OPTIONAL_PRICE_KEYS = frozenset({*names.USAGE_DETAILS.values(), names.USAGE_INCOMPLETE, names.SERVICE_TIER})


def get_usage_details(usage: Usage) -> dict[str, int] | None:
    """Return the value of `StepRecord.usage_details` for `usage`."""
    if not any(counts := _get_detail_counts(usage)):
        return None
    return {
        name: count for name, value in zip(names.USAGE_DETAILS, counts, strict=True) if (count := parse_count(value))
    }


def parse_step_record(attributes: Attributes) -> StepRecord | None:
    """Parse the `attributes` of a first-party span, or return None if they have no valid step kind."""
    get = attributes.get
    step: Any = get(names.STEP)
    if step not in _STEP_KINDS:
        return None
    outcome = get(names.OUTCOME, "ok")
    record = StepRecord(
        step,
        outcome if outcome in _OUTCOMES or (outcome == _LOST and get(names.METERED) is True) else OTHER,
        parse_text(get(names.AGENT)),
        parse_text(get(names.TURN_ID)),
        parse_text(get(names.INVOCATION_ID)),
        parse_text(get(names.SESSION_ID)),
        parse_text(get(names.USER_ID)),
    )
    if outcome == "error":
        record.error_type = parse_text(get(names.ERROR_TYPE))
    elif outcome == "suspended":
        # The part of the turn that finishes the step reports it again.
        record.counted = False
    if parse_attributes := _PARSERS_BY_STEP_KIND[step]:
        parse_attributes(attributes, record)
    return record


def parse_model_attributes(attributes: Attributes, record: StepRecord) -> None:
    """Set the model fields of `record` from `attributes` in the current GenAI conventions."""
    get = attributes.get
    record.provider = parse_text(get(names.PROVIDER))
    record.model = parse_text(get(names.REQUEST_MODEL))
    record.response_model = parse_text(get(names.RESPONSE_MODEL))
    reasons = get(names.FINISH_REASONS)
    record.finish_reason = parse_text(
        reasons[0] if (type(reasons) is list or type(reasons) is tuple) and reasons else reasons
    )
    record.input_tokens = parse_count(get(names.INPUT_TOKENS))
    record.output_tokens = parse_count(get(names.OUTPUT_TOKENS))
    if names.CACHE_READ_TOKENS in attributes:
        record.cache_read_tokens = parse_count(get(names.CACHE_READ_TOKENS)) or 0
    if names.CACHE_WRITE_TOKENS in attributes:
        record.cache_write_tokens = parse_count(get(names.CACHE_WRITE_TOKENS)) or 0
    if names.REASONING_TOKENS in attributes:
        record.reasoning_tokens = parse_count(get(names.REASONING_TOKENS)) or 0
    if names.TIME_TO_FIRST_CHUNK in attributes:
        record.time_to_first_chunk = parse_seconds(get(names.TIME_TO_FIRST_CHUNK))


def _parse_first_party_model_attributes(attributes: Attributes, record: StepRecord) -> None:
    parse_model_attributes(attributes, record)
    if record.cache_read_tokens or record.cache_write_tokens or record.reasoning_tokens:
        record.include_separate_tokens()
    if names.COST in attributes:
        record.reported_cost = parse_cost(attributes[names.COST])
    if not _OPTIONAL_PRICE_KEYS.isdisjoint(attributes):
        get = attributes.get
        details = {name: count for name, key in names.USAGE_DETAILS.items() if (count := parse_count(get(key)))}
        record.usage_details = details or None
        record.is_usage_incomplete = get(names.USAGE_INCOMPLETE) is True
        record.service_tier = parse_text(get(names.SERVICE_TIER))
    if names.SERVER_ADDRESS in attributes:
        record.server_address = parse_text(attributes[names.SERVER_ADDRESS])


def _parse_invocation_attributes(attributes: Attributes, record: StepRecord) -> None:
    record.origin = _parse_enum(attributes.get(names.ORIGIN, "turn"), _ORIGINS)
    if names.RESUMED in attributes:
        _parse_resumption_attributes(attributes, record)


def _parse_resumption_attributes(attributes: Attributes, record: StepRecord) -> None:
    record.is_resumed = attributes.get(names.RESUMED) is True
    record.earlier_duration = parse_seconds(attributes.get(names.EARLIER_DURATION)) or 0.0


def _parse_tool_attributes(attributes: Attributes, record: StepRecord) -> None:
    record.tool = parse_text(attributes.get(names.TOOL))
    record.is_unknown_tool = attributes.get(names.TOOL_UNKNOWN) is True
    if names.TOOL_PERMISSION_WAIT in attributes:
        record.permission_wait = parse_seconds(attributes[names.TOOL_PERMISSION_WAIT]) or 0.0


def _parse_permission_attributes(attributes: Attributes, record: StepRecord) -> None:
    get = attributes.get
    record.tool = parse_text(get(names.PERMISSION_TOOL) or get(names.TOOL))
    record.is_unknown_tool = get(names.TOOL_UNKNOWN) is True
    record.resource_kind = _parse_enum(get(names.PERMISSION_RESOURCE_KIND), _RESOURCE_KINDS)
    if (decision := get(names.PERMISSION_OUTCOME)) in ("allowed", "denied"):
        record.decision = str(decision)
        record.decided_by = _parse_enum(get(names.PERMISSION_DECIDED_BY), _DECISION_SOURCES)
        record.permission_wait = parse_seconds(get(names.PERMISSION_APPROVAL_WAIT)) or 0.0
    elif record.outcome == "cancelled":
        record.decision = record.decided_by = "cancelled"


def _parse_artifact_attributes(attributes: Attributes, record: StepRecord) -> None:
    get = attributes.get
    record.operation = _parse_enum(get(names.ARTIFACT_OPERATION), _OPERATIONS)
    record.scope = _parse_enum(get(names.ARTIFACT_SCOPE, "session"), _SCOPES)
    record.missing = get(names.ARTIFACT_MISSING) is True
    record.version = parse_count(get(names.ARTIFACT_VERSION))
    record.size = parse_count(get(names.ARTIFACT_SIZE), MAX_SIZE_BYTES)


def _parse_task_attributes(attributes: Attributes, record: StepRecord) -> None:
    record.task_kind = parse_text(attributes.get(names.TASK_KIND))
    _parse_resumption_attributes(attributes, record)


def _parse_enum(value: Any, valid_values: tuple[str, ...]) -> str:
    return str(value) if value in valid_values else OTHER


_PARSERS_BY_STEP_KIND: dict[str, Callable[[Attributes, StepRecord], None] | None] = {
    "invocation": _parse_invocation_attributes,
    "agent": None,
    "model": _parse_first_party_model_attributes,
    "tool": _parse_tool_attributes,
    "callback": None,
    "permission": _parse_permission_attributes,
    "artifact": _parse_artifact_attributes,
    "task": _parse_task_attributes,
}
