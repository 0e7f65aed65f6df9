"""Builds the denial and artifact results from the steps that a backend fetched."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from adktrace.sidecar.storage.results.base import StepRef, to_datetime
from adktrace.sidecar.storage.results.steps import (
    ArtifactVersion,
    DenialReport,
    ToolDenials,
)

MAX_ARTIFACTS = 200


class ArtifactUse(NamedTuple):
    """One successful save, load or delete of an artifact."""

    turn_id: str | None
    span_id: bytes
    time_ns: int
    operation: str
    version: int | None
    size: int | None
    app: str


def build_denial_report(counts_by_tool: Mapping[str, list[int]], first_ns: int, last_ns: int) -> DenialReport:
    """Chart each tool's denial counts in the equal intervals from `first_ns` through `last_ns`."""
    tools = [_build_tool_denials(tool, counts) for tool, counts in counts_by_tool.items()]
    tools.sort(key=lambda denials: (denials.earlier - denials.later, -denials.later, denials.tool))
    return DenialReport(to_datetime(first_ns), to_datetime(last_ns), tools, partial=False)


def build_artifact_versions(uses: Iterable[ArtifactUse]) -> list[ArtifactVersion]:
    """Replay one artifact's `uses`, which are ordered oldest first, and return its versions, newest first."""
    versions: list[ArtifactVersion] = []
    existing: dict[int, ArtifactVersion] = {}
    for use in uses:
        step_ref, number = _to_step_ref(use), use.version
        if use.operation == "delete":
            while existing:
                existing.popitem()[1].deleted_by = step_ref
        elif number is not None:
            # A version number is saved twice when an in-memory service restarts.
            if number not in existing or (use.operation == "save" and existing[number].written_by):
                existing[number] = ArtifactVersion(number, use.size, None, [], None)
                versions.append(existing[number])
            if use.operation == "save":
                existing[number].written_by = step_ref
            else:
                existing[number].read_by.append(step_ref)
    return versions[::-1]


def _build_tool_denials(tool: str, counts: list[int]) -> ToolDenials:
    first_half, second_half = sum(counts[: len(counts) // 2]), sum(counts[len(counts) // 2 :])
    # A change must exceed both a quarter of the smaller half and one standard deviation of Poisson noise.
    threshold = max(min(first_half, second_half) / 4, (first_half + second_half) ** 0.5)
    change = second_half - first_half
    trend = "steady" if abs(change) <= threshold else "rising" if change > 0 else "falling"
    return ToolDenials(tool, first_half, second_half, trend, counts)


def _to_step_ref(step: ArtifactUse) -> StepRef:
    return StepRef(step.turn_id, step.span_id.hex(), to_datetime(step.time_ns))
