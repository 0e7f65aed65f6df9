"""Query parameter models. The API and the pages accept the same parameters."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from adktrace.otlp.span import MAX_TIME_NS
from adktrace.sidecar.config.quantities import parse_duration
from adktrace.sidecar.config.times import parse_time_ns
from adktrace.sidecar.storage.filter_syntax import parse_score_filter, split_label_filter, validate_group_key
from adktrace.sidecar.storage.text_search import MAX_QUERY_LENGTH
from adktrace.sidecar.storage.turn_summary import FindingKind

MAX_PAGE = 1000

_TRIMMED_PARAMETERS = ("since", "until", "min_duration_ms", "q")
MAX_REPEATED_FILTERS = 32
_ALIASES = {"user_id": "user", "session_id": "session"}


def _is_blank(name: str, value: object) -> bool:
    """Return whether the parameter `name` is unset. Whitespace is a valid id or name, but not a valid time."""
    return (value.strip() if name in _TRIMMED_PARAMETERS and isinstance(value, str) else value) in ("", None)


def _normalize_finding_kind(value: object) -> object:
    """Return `value` in the spelling of FindingKind. The pages print `tool_loop` as `tool loop`."""
    return "_".join(value.lower().replace("-", " ").split()) if isinstance(value, str) else value


def _parse_milliseconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return float(re.sub(r",(?=\d{3}\b)", "", value))
    except ValueError:
        return 1000 * parse_duration(value.strip())


def _validate_time(text: str) -> str:
    parse_time_ns(text)
    return text


def _remove_blank_items(items: object) -> object:
    """Accept a single string for a repeatable parameter, and ignore the empty fields of an HTML form."""
    items = [items] if isinstance(items, str) else items
    return [item for item in items if str(item).strip()] if isinstance(items, list | tuple) else items


def _validate_label_filter(text: str) -> str:
    return ":".join(split_label_filter(text))


def _validate_score_filter(text: str) -> str:
    parse_score_filter(text)
    return text


def _validate_cursor(text: str) -> str:
    if not re.fullmatch(r"\d{1,19}-\d{1,18}", text) or int(text.partition("-")[0]) > MAX_TIME_NS:
        raise ValueError("expected the unchanged `next` value of the previous page")
    return text


_REPEATABLE = BeforeValidator(_remove_blank_items)
_IGNORE_CASE = BeforeValidator(lambda value: value.strip().lower())

Outcome = Literal["ok", "error", "cancelled", "denied", "skipped", "suspended", "running", "lost"]
Time = Annotated[str, AfterValidator(_validate_time)]
GroupKey = Annotated[str, AfterValidator(validate_group_key)]
LabelFilter = Annotated[str, AfterValidator(_validate_label_filter)]
ScoreFilterText = Annotated[str, AfterValidator(_validate_score_filter)]
PageSize = Annotated[int, Field(ge=1), AfterValidator(lambda size: min(size, MAX_PAGE))]
RowNumber = Annotated[int, Field(ge=0, lt=2**62)]


class QueryParams(BaseModel):
    """The base of all parameter models. It rejects unknown names and ignores empty values, which HTML forms send."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_form_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {_ALIASES.get(name, name): value for name, value in fields.items() if not _is_blank(name, value)}

    def to_dict(self) -> dict[str, Any]:
        """Return the parameters that differ from their defaults."""
        return self.model_dump(exclude_defaults=True)

    def get_filters(self) -> dict[str, Any]:
        """Return the result of `to_dict` without the parameters for paging, sorting and grouping."""
        return self.model_dump(
            exclude_defaults=True, exclude={"limit", "cursor", "whole", "sort", "by"}, warnings=False
        )


class Period(QueryParams):
    """A time range."""

    since: Time | None = None
    """An age (`15m`, `2d`), `now`, a date and time (UTC unless it has an offset), or Unix time."""
    until: Time | None = None
    """The exclusive end, in the same format as `since`."""

    def get_bounds_ns(self) -> tuple[int, int]:
        """Return the first and last nanosecond of the period, both inclusive."""
        first_ns, end_ns = (min(max(parse_time_ns(text or "0"), 0), MAX_TIME_NS) for text in (self.since, self.until))
        return first_ns, end_ns - 1 if self.until else MAX_TIME_NS


class StepFilter(Period):
    """Filters steps by time, service and tool."""

    service: str | None = None
    tool: str | None = None


class TurnFilter(StepFilter):
    """Filters turns. A turn must match every parameter that is set."""

    agent: str | None = None
    """The agent that the turn started with."""
    user: str | None = None
    """Also accepted as `user_id`."""
    session: str | None = None
    """Also accepted as `session_id`."""
    model: str | None = None
    outcome: Annotated[Outcome, _IGNORE_CASE] | None = None
    min_duration_ms: Annotated[float, Field(ge=0, le=1e12), BeforeValidator(_parse_milliseconds)] | None = None
    """Milliseconds, or a duration with its unit, such as `2s`."""
    label: Annotated[list[LabelFilter], Field(max_length=MAX_REPEATED_FILTERS), _REPEATABLE] = []
    """`KEY:VALUE`, or `KEY:` for the turns without that label. It may be repeated."""
    q: Annotated[str, Field(max_length=MAX_QUERY_LENGTH)] | None = None
    """Words that all occur in the turn's errors, names, label values or captured content. Quote a phrase."""
    tool_outcome: Annotated[Literal["ok", "error", "cancelled", "denied", "skipped", "lost"], _IGNORE_CASE] | None = (
        None
    )
    """The outcome of one of the turn's tool calls. With `tool`, of a call of that tool."""
    finding: Annotated[FindingKind, BeforeValidator(_normalize_finding_kind)] | None = None
    score: Annotated[list[ScoreFilterText], Field(max_length=MAX_REPEATED_FILTERS), _REPEATABLE] = []
    """A name, one of `<`, `<=`, `=`, `>=` or `>`, and a number, such as `thumbs<1`. It may be repeated."""


class TurnQuery(TurnFilter):
    """A turn filter with sorting and paging."""

    sort: Annotated[Literal["duration", "cost", "tokens"], _IGNORE_CASE] | None = None
    """Largest first. The default is newest first."""
    limit: PageSize = 50
    """The page size, at most 1,000."""
    cursor: Annotated[str, AfterValidator(_validate_cursor)] | None = None
    """The `next` value of the previous page."""


class OverviewQuery(TurnFilter):
    """A turn filter for totals."""

    whole: bool = False
    """Has no effect: totals always cover all matching turns."""


class BreakdownQuery(TurnFilter):
    """A turn filter with the key by which turns are grouped."""

    by: GroupKey = "agent"
    """A label's key, or `user`, `agent`, `model` or `service`. Write `label:KEY` for a label with such a name."""
    sort: Annotated[Literal["cost", "turns", "errors", "duration", "tokens"], _IGNORE_CASE] = "cost"
    """Largest first. `duration` sorts by the 95th percentile."""
    limit: Annotated[int, Field(ge=1, lt=2**62)] | None = None
    """The maximum number of groups."""


class BreakdownPageQuery(BreakdownQuery):
    """The parameters of the Breakdown page, which chooses `by` from the stored labels if it is unset."""

    by: GroupKey = ""


class ComparisonQuery(TurnFilter):
    """A turn filter with the two groups to compare."""

    by: GroupKey = "version"
    """A label's key, or `user`, `agent`, `model` or `service`."""
    baseline: str | None = None
    """The default is the value that was introduced before the candidate."""
    candidate: str | None = None
    """The default is the value that was introduced last."""
    lower_is_better: Annotated[list[str], _REPEATABLE] = []
    """The name of a score for which a lower value is better. It may be repeated."""


class TurnsPageQuery(TurnQuery, OverviewQuery):
    """The parameters of the turn list page, which shows totals and one page of turns."""


@dataclass
class StepChoice:
    """The selected step, search text and page of a turn's waterfall."""

    step: str | None = None
    find: str | None = None
    page: int = 0
    """The 1-based page number. Defaults to the page of the selected step."""


class SessionKey(QueryParams):
    """Identifies a session."""

    session: str
    user: str | None = None
    """Distinguishes the sessions of different users that have the same id."""
    anonymous: bool = False
    """Selects the session whose turns have no user id."""
    service: str | None = None


class SessionQuery(SessionKey):
    """A session with paging."""

    limit: PageSize = 100
    after: RowNumber = 0
    """The number of turns to skip."""


class PermissionQuery(StepFilter):
    """Filters permission decisions, with paging."""

    decision: Annotated[Literal["allowed", "denied", "cancelled"], _IGNORE_CASE] | None = None
    decided_by: str | None = None
    limit: PageSize = 50
    cursor: RowNumber | None = None


class ApprovalQuery(QueryParams):
    """Filters pending approvals."""

    service: str | None = None
    tool: str | None = None


class ArtifactSearch(QueryParams):
    """Filters artifacts."""

    name: str | None = None
    """A substring of the name."""
    user: str | None = None


class ArtifactQuery(QueryParams):
    """Identifies an artifact."""

    name: str
    app: str | None = None
    user: str = ""
    session: str = ""
    """Omit it for a user-scoped artifact."""
