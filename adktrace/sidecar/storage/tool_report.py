"""Builds the tool report from the aggregates that a backend computes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from adktrace.sidecar.storage.results.base import StepRef, to_datetime
from adktrace.sidecar.storage.results.steps import FailureGroup, FailureVariant, ToolHealth, ToolReport

MAX_TOOLS = 500
MAX_FAILURE_GROUPS = 10
MAX_VARIANTS = 5


class ToolCounts(NamedTuple):
    """One tool's call counts in a period."""

    service: str
    tool: str
    calls: int
    errors: int
    denied: int


class FailureTotal(NamedTuple):
    """The failures of one tool that share an error type, a raising location and codes."""

    error_type: str
    location: str
    codes: str
    failure_count: int
    variant_count: int
    last_ns: int


class ToolFailureIndex(Protocol):
    """The aggregates of the failures in the report's period."""

    def list_groups(self, tool: ToolCounts) -> Sequence[FailureTotal]:
        """Return every group of failures of `tool`."""

    def list_variants(self, tool: ToolCounts, group: FailureTotal) -> list[FailureVariant]:
        """Return the latest message of `group` and then its most frequent ones, up to MAX_VARIANTS in total."""

    def get_first_failure(self, tool: ToolCounts, group: FailureTotal) -> StepRef:
        """Return the earliest failure of `group`."""

    def find_run_start_ns(self, tool: ToolCounts) -> int | None:
        """Return the time of the first failure after the last success of `tool`. It may precede the period."""

    def count_by_interval(self, tool: ToolCounts, first_ns: int, last_ns: int) -> list[int]:
        """Count the failures of `tool` in each of TREND_INTERVALS equal parts of `first_ns` through `last_ns`."""


def build_tool_report(counts: Sequence[ToolCounts], index: ToolFailureIndex, period: tuple[int, int]) -> ToolReport:
    """Describe the tools of `counts`, and chart their failures over `period`, a pair of inclusive nanosecond bounds."""
    # The first sort breaks ties, so that every backend returns the same order.
    counts = sorted(counts, reverse=True)
    ordered_counts = sorted(counts, key=lambda tool: (-tool.errors, -tool.calls, tool.tool))[:MAX_TOOLS]
    tools = [_build_tool_health(tool, index, period) for tool in ordered_counts]
    return ToolReport(to_datetime(period[0]), to_datetime(period[1]), tools, partial=False)


def _build_tool_health(tool: ToolCounts, index: ToolFailureIndex, period: tuple[int, int]) -> ToolHealth:
    groups = index.list_groups(tool) if tool.errors else []
    run_start_ns = index.find_run_start_ns(tool) if tool.errors else None
    return ToolHealth(
        *tool,
        failing_since=None if run_start_ns is None else to_datetime(run_start_ns),
        failures=[_build_failure_group(tool, group, index) for group in _select_groups(groups)],
        more_groups=len(groups[MAX_FAILURE_GROUPS:]),
        errors_over_time=index.count_by_interval(tool, *period),
    )


def _select_groups(groups: Sequence[FailureTotal]) -> list[FailureTotal]:
    """Return up to MAX_FAILURE_GROUPS of `groups`, largest first.

    The latest group of each error type is preferred, so that frequent errors cannot displace a new one.
    """
    by_size = sorted(groups, key=lambda group: (-group.failure_count, group.last_ns))
    latest_by_type = {group.error_type: group for group in sorted(groups, key=lambda group: group.last_ns)}
    latest_groups = sorted(latest_by_type.values(), key=lambda group: -group.last_ns)[: MAX_FAILURE_GROUPS // 2]
    selected = list(dict.fromkeys([*latest_groups, *by_size]))[:MAX_FAILURE_GROUPS]
    return [group for group in by_size if group in selected]


def _build_failure_group(tool: ToolCounts, group: FailureTotal, index: ToolFailureIndex) -> FailureGroup:
    variants = index.list_variants(tool, group)
    return FailureGroup(
        error_type=group.error_type,
        message=variants[0].message,
        count=group.failure_count,
        first=index.get_first_failure(tool, group),
        last=variants[0].last,
        location=group.location,
        codes=group.codes.split(),
        variants=variants,
        more_variants=group.variant_count - len(variants),
    )
